//! Loading and saving one file.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use candle_core::{DType, Device, Tensor, Var};
use cuheap_candle::safetensors::{load, save};
use cuheap_support::{random, skip};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tempfile::tempdir;

use crate::*;

/// Compares with the safetensors crate's reading of `path`, bit for bit.
fn assert_is_file(model: &Model, path: &Path) {
    let file = fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(model.len(), file.len());
    for (name, expected) in file.iter() {
        let found = &model[name];
        assert_eq!(
            (found.dtype().into(), found.dims()),
            (expected.dtype(), expected.shape())
        );
        assert!(bytes_of(found) == expected.data(), "{name} differs");
    }
}

/// Set `CUHEAP_TEST_MODEL` to a file such as the `model.safetensors` of distilbert/distilgpt2.
#[test]
fn a_published_model_loads_and_saves_bit_for_bit() {
    let Some(path) = std::env::var_os("CUHEAP_TEST_MODEL") else {
        return skip("CUHEAP_TEST_MODEL does not name a safetensors file");
    };
    for device in devices() {
        let (model, folder) = (load(&path, &device).unwrap(), tempdir().unwrap());
        assert!(!model.is_empty());
        assert_is_file(&model, path.as_ref());

        let copy = folder.path().join("copy.safetensors");
        save(&model, &copy).unwrap();
        assert_is_file(&model, &copy);
        cuheap_candle::safetensors::save_sharded(&model, folder.path(), 100 << 20).unwrap();
        assert_is_file(&load(folder.path(), &device).unwrap(), path.as_ref());
    }
}

#[test]
fn load_gives_what_candle_gives() {
    let mut tensors = Vec::new();
    let dtypes = WHOLE_BYTE_TYPES
        .into_iter()
        .chain(PACKED_TYPES)
        .map(Dtype::from);
    for (seed, dtype) in (0..).zip(dtypes.chain([Dtype::U16])) {
        let large = if dtype == Dtype::F64 { 150_001 } else { 3 };
        for shape in [vec![large, 4], vec![0, 4]] {
            let size = shape.iter().product::<usize>() * dtype.bitsize() / 8;
            tensors.push((
                format!("{dtype} {shape:?}"),
                dtype,
                shape,
                random::bytes(seed, size),
            ));
        }
    }
    let views = (tensors.iter()).map(|(name, dtype, shape, bytes)| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    let notes = HashMap::from([("format".into(), "pt".into())]);
    let mut file = safetensors::serialize(views, Some(notes)).unwrap();
    // Older writers do not pad the header, so that no tensor is aligned.
    let length = u64::from_le_bytes(file[..8].try_into().unwrap());
    file.insert(8 + length as usize, b' ');
    file[..8].copy_from_slice(&(length + 1).to_le_bytes());

    let folder = tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    fs::write(&path, file).unwrap();
    let expected = candle_core::safetensors::load(&path, &Device::Cpu).unwrap();
    for device in devices() {
        assert_same_model(&load(&path, &device).unwrap(), &expected, &device);
        assert_same_model(&load(folder.path(), &device).unwrap(), &expected, &device);
    }
}

#[test]
fn save_writes_the_bytes_that_candle_writes() {
    let folder = tempdir().unwrap();
    let [ours, theirs] = ["ours", "theirs"].map(|name| folder.path().join(name));
    // candle panics when it saves this type.
    let model = |device: &Device| {
        let mut model = sample_model(device);
        model.retain(|_, tensor| tensor.dtype() != DType::F8E8M0);
        model
    };
    candle_core::safetensors::save(&model(&Device::Cpu), &theirs).unwrap();
    for device in devices() {
        save(&model(&device), &ours).unwrap();
        assert!(fs::read(&ours).unwrap() == fs::read(&theirs).unwrap());
    }
}

#[test]
fn one_file_takes_any_types_views_and_devices() {
    let mut model = Model::new();
    for (nth, device) in devices().iter().enumerate() {
        // Of these, candle has a kernel to pack only the first.
        for dtype in [DType::F32, DType::I16] {
            let tensor = noise(nth as u64, dtype, &[5, 7, 9], device);
            for (name, view) in views() {
                model.insert(format!("{nth} {dtype:?} {name}"), view(&tensor).unwrap());
            }
        }
        let scales = noise(6, DType::F8E8M0, &[3, 4], device).t().unwrap();
        model.insert(format!("{nth} scales"), scales);
        for dtype in PACKED_TYPES {
            model.insert(format!("{nth} {dtype:?}"), noise(7, dtype, &[3, 4], device));
        }
        let variable = Var::from_tensor(&noise(8, DType::F32, &[6], device)).unwrap();
        model.insert(format!("{nth} variable"), variable.into_inner());
    }
    let folder = tempdir().unwrap();
    let path = folder.path().join("mixed.safetensors");
    save(&model, &path).unwrap();
    assert_is_file(&model, &path);
}

#[test]
fn a_model_may_have_no_tensors_or_no_bytes() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("empty.safetensors");
    for device in devices() {
        let empty = Model::from([("empty".into(), noise(0, DType::F32, &[0], &device))]);
        for model in [Model::new(), empty] {
            save(&model, &path).unwrap();
            assert_same_model(&load(&path, &device).unwrap(), &model, &device);
        }
    }
}

#[test]
fn a_saved_file_has_the_usual_permissions_or_the_old_ones() {
    let folder = tempdir().unwrap();
    let [usual, path] = ["usual", "model"].map(|name| folder.path().join(name));
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    fs::write(&usual, "").unwrap();
    save(Model::new(), &path).unwrap();
    assert_eq!(mode(&path), mode(&usual));

    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    save(Model::new(), &path).unwrap();
    assert_eq!(mode(&path), 0o640);
}

#[test]
fn a_failed_save_keeps_the_old_file_and_leaves_no_other() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.safetensors");
    save(sample_model(&Device::Cpu), &path).unwrap();
    let before = contents(folder.path());
    for device in devices() {
        let good = noise(0, DType::F32, &[4], &device);
        // This fault is found only when the file is partly written.
        let short = Tensor::from_raw_buffer(&[0], DType::F4, &[64], &device).unwrap();
        for (name, tensor, words) in [
            ("good", good.clone(), "two tensors are named \"good\""),
            ("__metadata__", good.clone(), "__metadata__"),
            ("odd", noise(0, DType::F4, &[3], &device), "whole bytes"),
            (
                "strided",
                noise(0, DType::F4, &[2, 2], &device).t().unwrap(),
                "contiguous",
            ),
            ("short", short, "its storage has only 1"),
        ] {
            assert_fails(
                save([("good", &good), (name, &tensor)], &path),
                &path,
                &[words],
            );
            assert!(contents(folder.path()) == before, "{name}");
        }
    }
}

#[cfg(feature = "cuda")]
#[test]
fn a_save_that_the_gpu_fails_keeps_the_old_file() {
    cuheap_support::isolated(&[("CUHEAP_SIM", "1")], || {
        let (folder, model) = (tempdir().unwrap(), sample_model(&gpus()[0]));
        let path = folder.path().join("model.safetensors");
        fs::write(&path, "old").unwrap();
        let before = contents(folder.path());
        let _refusals = ["cuMemcpyAsync", "cuMemcpyDtoHAsync_v2"]
            .map(|call| cuheap_support::sim::refuse(call, 999));
        assert_fails(save(&model, &path), &path, &["cuMemcpy"]);
        assert!(contents(folder.path()) == before);
    });
}

#[test]
fn save_replaces_nothing_but_files() {
    let folder = tempdir().unwrap();
    assert_fails(
        save(Model::new(), folder.path()),
        folder.path(),
        &["is a folder"],
    );

    let socket = folder.path().join("socket");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    assert_fails(
        save(Model::new(), &socket),
        &socket,
        &["not a regular file"],
    );
    assert_fails(
        load(&socket, &Device::Cpu),
        &socket,
        &["not a regular file"],
    );

    let nowhere = folder.path().join("missing/model.safetensors");
    assert_fails(save(Model::new(), &nowhere), &nowhere, &["No such file"]);
}
