//! Bad files are errors that name the file and the cause.

use std::fs;

use cuheap_candle::safetensors::load;
use tempfile::tempdir;

use crate::{assert_fails, devices};

const TWO_FLOATS: &str = r#"{"dtype":"F32","shape":[2],"data_offsets":[0,8]}"#;

fn file(header: impl AsRef<[u8]>, data: usize) -> Vec<u8> {
    let header = header.as_ref();
    [&(header.len() as u64).to_le_bytes(), header, &vec![0; data]].concat()
}

fn one_tensor(info: &str, data: usize) -> Vec<u8> {
    file(format!(r#"{{"a":{info}}}"#), data)
}

#[track_caller]
fn assert_refused<'a>(cases: impl IntoIterator<Item = (Vec<u8>, &'a str)>) {
    let (folder, devices) = (tempdir().unwrap(), devices());
    let path = folder.path().join("bad.safetensors");
    for (bytes, cause) in cases {
        fs::write(&path, bytes).unwrap();
        for device in &devices {
            assert_fails(load(&path, device), &path, &[cause]);
        }
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let whole = one_tensor(TWO_FLOATS, 8);
    assert_refused((0..whole.len()).map(|len| (whole[..len].to_vec(), "truncated")));
}

#[test]
fn other_kinds_of_file_are_recognised() {
    assert_refused([
        (
            b"version https://git-lfs.github.com/spec/v1\n".to_vec(),
            "git lfs pull",
        ),
        (
            b"<!DOCTYPE html>".to_vec(),
            "not a safetensors file: it starts with \"<!DOCTYP\"",
        ),
        (vec![0xFF; 64], "not a safetensors file"),
        (
            ["\u{FEFF}".as_bytes(), &one_tensor(TWO_FLOATS, 8)].concat(),
            "byte order mark",
        ),
        (file("\u{FEFF}{}", 0), "byte order mark"),
    ]);
}

#[test]
fn bad_headers_are_explained() {
    let changed = |from, to| one_tensor(&TWO_FLOATS.replace(from, to), 8);
    let empty = |shape| format!(r#"{{"dtype":"U8","shape":{shape},"data_offsets":[0,0]}}"#);
    let endless = r#"{"dtype":"U8","shape":[1000000000000],"data_offsets":[0,1000000000000]}"#;
    assert_refused([
        (vec![0; 64], "header is malformed"),
        (file("{", 0), "header is malformed"),
        (file("[]", 0), "a key for each tensor"),
        (file(b"{\"\xFF\":1}", 0), "header is malformed"),
        (one_tensor(TWO_FLOATS, 9), "accounts for only"),
        (one_tensor(endless, 8), "truncated"),
        (changed("[2]", "[3]"), "invalid shape"),
        (changed("[2]", "[-2]"), "header is malformed"),
        (changed("[0,8]", "[8,0]"), "invalid offset for tensor `a`"),
        (changed("F32", "F33"), "F33"),
        (
            changed(r#""F32","shape":[2]"#, r#""BOOL","shape":[8]"#),
            "\"a\" has the element type BOOL",
        ),
        (
            one_tensor(&empty("[0,9999999999,9999999999]"), 0),
            "too large",
        ),
        (
            file(format!(r#"{{"a":{TWO_FLOATS},"b":{TWO_FLOATS}}}"#), 8),
            "invalid offset",
        ),
        (
            file(format!(r#"{{"a":{TWO_FLOATS},"a":{TWO_FLOATS}}}"#), 8),
            "\"a\" appears twice",
        ),
    ]);
}

#[test]
fn a_missing_model_is_named() {
    let (folder, device) = (tempdir().unwrap(), candle_core::Device::Cpu);
    let path = folder.path().join("model.safetensors");
    assert_fails(load(&path, &device), &path, &["No such file"]);
    assert_fails(
        load(folder.path(), &device),
        folder.path(),
        &["neither model.safetensors nor"],
    );
    std::os::unix::fs::symlink("gone", &path).unwrap();
    assert_fails(load(folder.path(), &device), &path, &["No such file"]);
}
