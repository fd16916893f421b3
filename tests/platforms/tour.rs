//! Every sort of public call, with its results checked. Each platform takes this tour.

use std::io::Write;
use std::time::Duration;

use cuheap::{Device, Piece, Pinned, Queue, Rect, clause, profile};
use cuheap_support::{kernels, random};

use crate::common::*;

/// One for each way in which a copy is staged.
const SIZES: [usize; 5] = [100, 100 * KIB, 600 * KIB, 3 * MIB / 2, 5 * MIB];

/// On an idle stream, and on one so busy that a call which forgets to wait gets ahead of it.
pub fn everything(queue: &Queue) {
    profile::start();
    copies(queue, &|| ());
    copies(queue, &|| {
        kernels::stall(queue.stream(), Duration::from_millis(3))
    });
    launches(queue);
    queue.synchronize().unwrap();
    assert!(profile::take().to_string().contains("tour.rs"));
    cuheap::trim();
}

/// All that needs no kernel of the program's. `delay` comes before each call that moves bytes.
pub fn copies(queue: &Queue, delay: &dyn Fn()) {
    for size in SIZES {
        let bytes = random::bytes(size as u64, size);
        blocking(queue, &bytes, delay);
        asynchronous(queue, &bytes, delay);
        in_pieces(queue, &bytes, delay);
    }
    let bytes = random::bytes(1, MIB);
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&bytes).unwrap();
    let mut on_gpu = queue.zeros::<u8>(MIB).unwrap();
    delay();
    let mut load = queue.load_file(&file);
    load.range(0, &mut on_gpu);
    load.run().unwrap();
    assert!(queue.download(&on_gpu).unwrap() == bytes);
}

fn blocking(queue: &Queue, bytes: &[u8], delay: &dyn Fn()) {
    let mut source = bytes.to_vec();
    delay();
    let slice = queue.upload(&source).unwrap();
    source.fill(0);
    delay();
    assert!(queue.download(&slice).unwrap() == bytes);

    let mut boxed = Device::<[u8]>::zeroed(queue, bytes.len()).unwrap();
    delay();
    queue.copy(&slice, &mut boxed).unwrap();
    queue.copy(&boxed, &mut source).unwrap();
    assert!(source == bytes);
    let slice = boxed.into_cuda_slice().unwrap();
    delay();
    assert!(queue.download_pinned(&slice).unwrap()[..] == *bytes);
}

fn asynchronous(queue: &Queue, bytes: &[u8], delay: &dyn Fn()) {
    let (other, len) = (queue.sibling().unwrap(), bytes.len());
    let mut on_gpu = Device::<[u8]>::zeroed(queue, len).unwrap();
    delay();
    let up = queue.upload_async(bytes.to_vec(), &mut on_gpu).unwrap();
    let down = other.download_async(&on_gpu, vec![0; len]).unwrap();
    up.wait().unwrap().fill(0);
    assert!(pollster::block_on(down).unwrap() == bytes);

    let mut pinned = Pinned::<[u8]>::zeroed(len);
    delay();
    queue.copy_async(&on_gpu, &mut pinned).unwrap();
    assert!(pinned[..] == *bytes);

    let mut back = vec![0; len];
    delay();
    let scoped = queue.scope(|scope| scope.download(&on_gpu, &mut back).map(drop));
    assert!(scoped.is_ok() && back == bytes);
}

fn in_pieces(queue: &Queue, bytes: &[u8], delay: &dyn Fn()) {
    let (len, part) = (bytes.len(), bytes.len() / 10);
    let piece = |index| Piece {
        src: index * part,
        dst: (9 - index) * part,
        len: part,
    };
    let reversed: Vec<_> = (0..10).map(piece).collect();
    let [mut first, mut second] = [(); 2].map(|()| queue.zeros::<u8>(len).unwrap());
    let mut host = bytes.to_vec();
    delay();
    queue.copy_pieces(&host, &mut first, &reversed).unwrap();
    host.fill(0);
    queue.copy_pieces(&first, &mut second, &reversed).unwrap();
    delay();
    queue.copy_pieces(&first, &mut host, &reversed).unwrap();
    assert!(host[..10 * part] == bytes[..10 * part]);

    let (from, to) = (Rect::new(0..10, 1..part, part), Rect::dense(10, part - 1));
    delay();
    queue.copy_2d(&second, from, &mut host, to).unwrap();
    let mut rows = host.chunks(part - 1).zip(bytes.chunks(part)).take(10);
    assert!(rows.all(|(found, row)| *found == row[1..]));
}

fn launches(queue: &Queue) {
    let kernel = kernels::load(queue.context(), "add_u32");
    let mut data = vec![1u32; 100_000];
    let len = data.len() as u64;
    let add = |data: &mut [u32]| {
        let mut launch = queue.launch(&kernel);
        launch.arg(len).arg(2u32).read_write(data);
        // SAFETY: the arguments are the kernel's.
        unsafe { launch.run(ONE_BLOCK) }
    };
    add(&mut data).unwrap();
    assert!(data.iter().all(|&value| value == 3));
    queue.enter(clause::copy_in(&data)).unwrap();
    add(&mut data).and_then(|()| add(&mut data)).unwrap();
    queue.exit(clause::copy_out(&mut data)).unwrap();
    assert!(data.iter().all(|&value| value == 7));
}
