//! Loads two extension modules, and has each copy its own memory and the other's.

use std::{env, slice, thread};

use libloading::Library;

const LEN: usize = 1 << 20;

fn main() {
    // SAFETY: the arguments name builds of `extension.rs`.
    let load = |argument| unsafe { Library::new(env::args().nth(argument).unwrap()) }.unwrap();
    let (first, second) = (load(1), load(2));
    thread::scope(|scope| {
        for boxed in [false, true] {
            for (owner, other) in [(&first, &second), (&second, &first)] {
                // A twin-mapped heap is pageable to every cuheap but its own.
                scope.spawn(move || share(owner, boxed, &[(owner, true), (other, boxed)]));
            }
        }
    });
    first.close().unwrap();
    share(&second, false, &[(&second, true)]);
}

/// Each of `users` comes with whether its copies should be direct.
fn share(owner: &Library, boxed: bool, users: &[(&Library, bool)]) {
    type Lend = extern "C" fn(usize, bool) -> *mut u32;
    type Increment = unsafe extern "C" fn(*mut u32, usize) -> bool;
    // SAFETY: that is its signature, and it lends `LEN` elements for good.
    let elements = unsafe {
        let lend = owner.get::<Lend>("lend").unwrap();
        slice::from_raw_parts_mut(lend(LEN, boxed), LEN)
    };
    (elements.iter_mut().zip(0..)).for_each(|(element, index)| *element = index);
    for (&(user, direct), count) in users.iter().cycle().zip(1..=4) {
        // SAFETY: that is its signature, and the elements are borrowed.
        let was_direct = unsafe {
            let increment = user.get::<Increment>("increment").unwrap();
            increment(elements.as_mut_ptr(), LEN)
        };
        assert_eq!(was_direct, direct, "copy {count}, boxed: {boxed}");
        assert!(elements.iter().copied().eq(count..count + LEN as u32));
    }
}
