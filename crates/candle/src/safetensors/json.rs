//! The JSON of headers and indexes.

use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;

use candle_core::{Error, Result, bail};
use serde::de::{self, DeserializeOwned, MapAccess};
use serde::{Deserialize, Deserializer};

/// Parses `text`, which is a file's `what`.
pub(super) fn parse<T: DeserializeOwned>(text: &[u8], what: &str) -> Result<T> {
    refuse_known_mistakes(text)?;
    serde_json::from_slice(text)
        .map_err(|error| Error::msg(format_args!("the {what} is malformed: {error}")))
}

/// Explains data whose `start` shows what has gone wrong.
pub(super) fn refuse_known_mistakes(start: &[u8]) -> Result<()> {
    match start {
        [0xEF, 0xBB, 0xBF, ..] | [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..] => {
            bail!("it has a byte order mark (BOM), which the format does not allow")
        }
        _ if start.starts_with(b"version ") => {
            bail!("this is a Git LFS pointer; run `git lfs pull` to fetch the file itself")
        }
        _ => Ok(()),
    }
}

/// An object whose keys are tensors' names. serde's own maps keep the last of two equal keys in
/// silence, and this one refuses them.
pub(super) struct ByName<T>(pub(super) BTreeMap<String, T>);

impl<'de, T: Deserialize<'de>> Deserialize<'de> for ByName<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        deserializer.deserialize_map(Visitor(PhantomData))
    }
}

struct Visitor<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Visitor<T> {
    type Value = ByName<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object with a key for each tensor")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> std::result::Result<ByName<T>, A::Error> {
        let mut all = BTreeMap::new();
        while let Some(name) = map.next_key::<String>()? {
            if all.contains_key(&name) {
                return Err(de::Error::custom(format_args!("{name:?} appears twice")));
            }
            all.insert(name, map.next_value()?);
        }
        Ok(ByName(all))
    }
}
