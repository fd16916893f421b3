//! Reads the `CUHEAP_` variables, and reports the bad ones.

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering;

use super::format::{self, Format};
use super::{Key, Origin, Settings, Stored};
use crate::base::say;

const PREFIX: &[u8] = b"CUHEAP_";
/// What a file's setting means when it is merely switched on.
const USUAL_FILE: &CStr = c"cuheap-%p.json";

unsafe extern "C" {
    static environ: *const *const c_char;
}

/// The process's variables, borrowed in place because `std::env` allocates.
fn variables() -> impl Iterator<Item = (&'static [u8], &'static [u8])> {
    // SAFETY: whoever changes the environment promises that no other thread is reading it.
    let list = unsafe { environ };
    (0..)
        .map_while(move |index| {
            // SAFETY: `environ` is null, or a list of C strings that ends with a null.
            unsafe {
                let entry = (!list.is_null()).then(|| *list.add(index))?;
                (!entry.is_null()).then(|| CStr::from_ptr(entry).to_bytes())
            }
        })
        .filter_map(|entry| {
            let equals = entry.iter().position(|&byte| byte == b'=')?;
            Some((&entry[..equals], entry[equals + 1..].trim_ascii()))
        })
}

pub(super) fn read_into(settings: &Settings) {
    for (name, text) in variables() {
        let ours = name
            .get(..PREFIX.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(PREFIX));
        if !ours || text.is_empty() {
            continue;
        }
        let nearest = Key::ALL
            .iter()
            .map(|&key| (edits(name, key.name().as_bytes()), key, key.name()))
            .min_by_key(|&(edits, ..)| edits);
        match nearest {
            Some((_, key, known)) if name == known.as_bytes() => {
                if let Some(value) = value_of(key, known, text) {
                    let word = Stored::pack(value, Origin::Environment);
                    settings.0[key as usize].0.store(word, Ordering::Release);
                }
            }
            // Names that are far from ours belong to other tools.
            Some((..=2, _, known)) => say(format_args!(
                "{} is not a setting and is ignored; did you mean {known}?",
                name.escape_ascii()
            )),
            _ => {}
        }
    }
}

fn value_of(key: Key, name: &str, text: &[u8]) -> Option<usize> {
    let switch = str::from_utf8(text).ok().and_then(format::switch);
    if let (Format::File, Some(on)) = (key.format(), switch) {
        return on.then_some(USUAL_FILE.as_ptr() as usize);
    }
    key.format().parse(text).or_else(|| {
        // Whoever set this limit wanted one, so a slip must not lift it.
        let forbids = key == Key::ManagedLimit;
        let outcome = if forbids {
            "no managed memory will be allocated"
        } else {
            "the default holds"
        };
        say(format_args!(
            "{name}=\"{}\" is not valid: it takes {}; {outcome}",
            text[..text.len().min(80)].escape_ascii(),
            key.format()
        ));
        forbids.then_some(0)
    })
}

/// The edit distance from `typed` to `known`, letter case aside.
fn edits(typed: &[u8], known: &[u8]) -> usize {
    let mut row: [usize; 32] = std::array::from_fn(|index| index);
    for letter in typed {
        let mut diagonal = row[0];
        row[0] += 1;
        for (index, other) in known.iter().enumerate() {
            let replaced = diagonal + usize::from(!letter.eq_ignore_ascii_case(other));
            diagonal = row[index + 1];
            row[index + 1] = replaced.min(row[index] + 1).min(diagonal + 1);
        }
    }
    row[known.len()]
}
