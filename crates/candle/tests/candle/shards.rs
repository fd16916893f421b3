//! Shards and their index.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use candle_core::{DType, Device, Tensor};
use cuheap_candle::safetensors::{load, save_sharded};
use tempfile::{TempDir, tempdir};

use crate::*;

const INDEX: &str = "model.safetensors.index.json";

/// Tensors of 400 bytes each.
fn model(seed: u64, names: &[&str]) -> Model {
    let tensor = |name: &str| {
        noise(
            seed + name.as_bytes()[0] as u64,
            DType::F32,
            &[100],
            &Device::Cpu,
        )
    };
    names
        .iter()
        .map(|&name| (name.into(), tensor(name)))
        .collect()
}

/// A folder in which candle has saved the shards `ab`, `bc` and `c`, with the tensors that they spell.
fn folder_with_shards() -> TempDir {
    let folder = tempdir().unwrap();
    for names in [&["a", "b"][..], &["b", "c"], &["c"]] {
        candle_core::safetensors::save(&model(0, names), folder.path().join(names.concat()))
            .unwrap();
    }
    folder
}

fn index(pairs: &str) -> String {
    format!(r#"{{"metadata":{{"total_size":1}},"weight_map":{{{pairs}}}}}"#)
}

#[test]
fn shards_load_by_their_index_or_its_folder() {
    let folder = folder_with_shards();
    // As in a Hugging Face cache, the files are links to another folder.
    let snapshot = folder.path().join("snapshot");
    fs::create_dir_all(snapshot.join("sub")).unwrap();
    fs::write(
        folder.path().join("blob"),
        index(r#""a":"ab","b":"./ab","c":"sub/c""#),
    )
    .unwrap();
    for (target, link) in [("../blob", INDEX), ("../ab", "ab"), ("../../c", "sub/c")] {
        std::os::unix::fs::symlink(target, snapshot.join(link)).unwrap();
    }
    for device in devices() {
        for path in [&snapshot, &snapshot.join(INDEX)] {
            assert_same_model(
                &load(path, &device).unwrap(),
                &model(0, &["a", "b", "c"]),
                &device,
            );
        }
    }
}

#[test]
fn an_index_may_be_saved_as_windows_saves_text() {
    let folder = folder_with_shards();
    let text = format!("\u{FEFF}{}\r\n", index("\r\n\"c\": \"c\"\r\n"));
    fs::write(folder.path().join(INDEX), text).unwrap();
    let loaded = load(folder.path(), &Device::Cpu).unwrap();
    assert_same_model(&loaded, &model(0, &["c"]), &Device::Cpu);
}

#[test]
fn bad_indexes_are_explained() {
    let folder = folder_with_shards();
    fs::write(
        folder.path().join("cut"),
        &fs::read(folder.path().join("c")).unwrap()[..99],
    )
    .unwrap();
    let absolute = format!(r#""c":{:?}"#, folder.path().join("c"));
    let cases: [(String, &str, &[&str]); 11] = [
        (index(r#""a":"ab","c":"gone""#), "gone", &["No such file"]),
        (index(r#""a":"ab","c":"cut""#), "cut", &["truncated"]),
        (
            index(r#""a":"ab","z":"ab""#),
            "ab",
            &["lacks tensor \"z\"", INDEX],
        ),
        (
            index(r#""a":"ab","b":"c""#),
            "c",
            &["lacks tensor \"b\"", INDEX],
        ),
        (
            index(r#""a":"ab","c":"bc""#),
            "bc",
            &["tensor \"b\" is also in", "/ab"],
        ),
        (
            index(r#""c":"bc","c":"c""#),
            INDEX,
            &["\"c\" appears twice"],
        ),
        (
            index(r#""c":"sub/../../c""#),
            INDEX,
            &["outside the index's folder"],
        ),
        (index(&absolute), INDEX, &["outside the index's folder"]),
        (index(r#""c":7"#), INDEX, &["index is malformed"]),
        (
            index(r#""c":"c""#)[..50].into(),
            INDEX,
            &["index is malformed", "EOF"],
        ),
        (r#"{"model_type":"gpt2"}"#.into(), INDEX, &["weight_map"]),
    ];
    for device in devices() {
        for (text, culprit, words) in &cases {
            fs::write(folder.path().join(INDEX), text).unwrap();
            assert_fails(
                load(folder.path(), &device),
                &folder.path().join(culprit),
                words,
            );
        }
    }
}

#[test]
fn saved_shards_keep_to_their_size_and_are_what_the_index_says() {
    let parent = tempdir().unwrap();
    let folder = parent.path().join("new/folder");
    let mut model = model(0, &["a", "b", "d"]);
    model.insert("c".into(), noise(0, DType::U8, &[1000], &Device::Cpu));
    save_sharded(&model, &folder, 800).unwrap();

    let shard = |nth| format!("model-0000{nth}-of-00003.safetensors");
    let index: serde_json::Value = serde_json::from_slice(&contents(&folder)[INDEX]).unwrap();
    let expected = serde_json::json!({
        "metadata": { "total_size": 2200 },
        "weight_map": { "a": shard(1), "b": shard(1), "c": shard(2), "d": shard(3) },
    });
    assert_eq!(index, expected);
    let read = |nth| candle_core::safetensors::load(folder.join(shard(nth)), &Device::Cpu).unwrap();
    assert_same_model(&(1..=3).flat_map(read).collect(), &model, &Device::Cpu);
}

#[test]
fn saved_shards_load_again() {
    for device in devices() {
        let (folder, model) = (tempdir().unwrap(), sample_model(&device));
        save_sharded(&model, folder.path(), 300).unwrap();
        assert_same_model(&load(folder.path(), &device).unwrap(), &model, &device);
    }
}

#[test]
fn a_new_model_replaces_the_old_shards_and_no_other_file() {
    let folder = folder_with_shards();
    // The second shard is missing, and has the name that a new one will take.
    let old = index(r#""a":"ab","c":"model-00001-of-00002.safetensors""#);
    fs::write(folder.path().join(INDEX), old).unwrap();
    for (seed, suffix) in [(1, ""), (2, "-2"), (3, "")] {
        let model = model(seed, &["a", "b"]);
        save_sharded(&model, folder.path(), 400).unwrap();
        assert_same_model(
            &load(folder.path(), &Device::Cpu).unwrap(),
            &model,
            &Device::Cpu,
        );
        let shard = |nth| format!("model-0000{nth}-of-00002{suffix}.safetensors");
        let names: Vec<_> = contents(folder.path()).into_keys().collect();
        assert_eq!(names, ["ab", "bc", "c", &shard(1), &shard(2), INDEX]);
    }
}

#[test]
fn a_failure_in_the_last_shard_keeps_the_old_model() {
    let folder = tempdir().unwrap();
    save_sharded(model(0, &["a", "b"]), folder.path(), 400).unwrap();
    let (before, mut new) = (contents(folder.path()), model(1, &["a"]));
    let short = Tensor::from_raw_buffer(&[0], DType::F4, &[64], &Device::Cpu).unwrap();
    new.insert("b".into(), short);
    let culprit = folder.path().join("model-00002-of-00002-2.safetensors");
    assert_fails(
        save_sharded(&new, folder.path(), 400),
        &culprit,
        &["storage"],
    );
    assert!(contents(folder.path()) == before);
}

#[test]
fn shards_are_not_saved_where_a_single_file_would_hide_them() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("model.safetensors"), "old").unwrap();
    let before = contents(folder.path());
    let outcome = save_sharded(model(0, &["a"]), folder.path(), 400);
    assert_fails(outcome, folder.path(), &["would hide the shards"]);
    assert!(contents(folder.path()) == before);
}

#[test]
fn new_shards_are_as_private_as_the_old_index() {
    let folder = tempdir().unwrap();
    save_sharded(model(0, &["a"]), folder.path(), 400).unwrap();
    fs::set_permissions(folder.path().join(INDEX), fs::Permissions::from_mode(0o600)).unwrap();
    save_sharded(model(1, &["a", "b"]), folder.path(), 400).unwrap();
    let mode = |name| {
        folder
            .path()
            .join(name)
            .metadata()
            .unwrap()
            .permissions()
            .mode()
            & 0o777
    };
    assert_eq!(
        Vec::from_iter(contents(folder.path()).into_keys().map(mode)),
        [0o600; 3]
    );
}

#[test]
fn an_index_that_cannot_be_read_is_not_replaced() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join(INDEX), "{").unwrap();
    let before = contents(folder.path());
    let outcome = save_sharded(model(0, &["a"]), folder.path(), 400);
    assert_fails(outcome, &folder.path().join(INDEX), &["malformed"]);
    assert!(contents(folder.path()) == before);
}
