//! Settings, as people type them and as code gives them.

use cuheap::{Config, ErrorKind, Kind, Origin, Policy, configure, kind_of, settings};
use cuheap_support::isolated;

use super::{MIB, PINNED, counters, filled, says, with};

fn listed(name: &str) -> (String, Origin) {
    let setting = settings()
        .list()
        .into_iter()
        .find(|setting| setting.name == name);
    setting
        .map(|setting| (setting.value, setting.origin))
        .unwrap()
}

#[test]
fn case_white_space_and_units_do_not_matter() {
    let typed = [
        ("CUHEAP_POLICY", " Pinned\n"),
        ("CUHEAP_MIN_SIZE", "128k"),
        ("CUHEAP_PINNED_LIMIT", "1.5 GiB"),
        ("CUHEAP_BUFFER_SIZE", "2MB"),
        ("CUHEAP_COPY_THREADS", "0"),
        ("CUHEAP_DEVICE", ""),
        ("CUHEAP_PROFILE", "Off"),
        ("CUHEAP_STRICT", "TRUE"),
    ];
    says(&typed, &[], || {
        let settings = settings();
        assert_eq!(
            (settings.policy(), settings.min_size()),
            (Policy::Pinned, 128 << 10)
        );
        assert_eq!(settings.pinned_limit(), 1536 * MIB);
        assert_eq!(
            (settings.buffer_size(), settings.copy_threads()),
            (Some(2 * MIB), Some(0))
        );
        assert_eq!(
            (settings.device(), settings.profile(), settings.strict()),
            (None, false, true)
        );
        assert_eq!(
            listed("CUHEAP_MIN_SIZE"),
            ("128 KiB".into(), Origin::Environment)
        );
        assert_eq!(listed("CUHEAP_DEVICE").1, Origin::Default);
    });
}

#[test]
fn each_mistake_gets_one_line_and_the_default_holds() {
    let typed = [
        ("CUHEAP_POLICY", "pined"),
        ("CUHEAP_MIN_SIZE", "12\ncows"),
        ("CUHEAP_BUFFER_SIZE", "0"),
        ("CUHEAP_COPY_THREADS", "-1"),
        ("CUHEAP_PINED_LIMIT", "1G"),
    ];
    let lines = [
        "CUHEAP_POLICY=\"pined\" is not valid: it takes nomanaged (or plain), pinned or managed",
        "CUHEAP_MIN_SIZE=\"12\\ncows\" is not valid: it takes a size",
        "CUHEAP_BUFFER_SIZE",
        "CUHEAP_COPY_THREADS",
        "did you mean CUHEAP_PINNED_LIMIT?",
    ];
    says(&typed, &lines, || {
        assert_eq!(
            (settings().policy(), settings().min_size()),
            (Policy::NoManaged, 64 << 10)
        );
        assert_eq!(
            (settings().buffer_size(), settings().copy_threads()),
            (None, None)
        );
    });
}

#[test]
fn code_sets_the_policy_after_the_runtime_has_allocated() {
    isolated(&[], || {
        let earlier = filled(100, 1);
        configure(Config::new().policy(Policy::Pinned).min_size(0)).unwrap();
        drop(earlier);
        assert!((1..2000).all(|len| kind_of(filled(len, 1).as_ptr()) == Kind::Pinned));
        assert_eq!(listed("CUHEAP_POLICY"), ("pinned".into(), Origin::Code));
        cuheap::validate_heap().unwrap();
    });
}

#[test]
fn a_variable_wins_over_code() {
    isolated(PINNED, || {
        configure(Config::new().policy(Policy::NoManaged).copy_threads(3)).unwrap();
        assert_eq!(
            (settings().policy(), settings().copy_threads()),
            (Policy::Pinned, Some(3))
        );
    });
}

#[test]
fn a_bad_or_late_value_changes_nothing() {
    isolated(&[], || {
        let _large = filled(MIB, 1);
        let late = configure(Config::new().policy(Policy::Pinned).reserve(MIB)).unwrap_err();
        assert_eq!(late.kind(), ErrorKind::Setting);
        assert!(
            late.to_string()
                .contains("too late to change CUHEAP_POLICY")
        );
        let bad = configure(Config::new().reserve(MIB).buffer_size(1)).unwrap_err();
        assert!(bad.to_string().contains("CUHEAP_BUFFER_SIZE"));
        assert_eq!(settings().reserve(), 0);
        configure(Config::new().policy(Policy::NoManaged).pinned_limit(MIB)).unwrap();
    });
}

#[test]
fn reading_a_setting_does_not_fix_it() {
    isolated(&[], || {
        let all = settings();
        assert_eq!(
            (all.strict(), all.buffer_size(), all.trace()),
            (false, None, None)
        );
        configure(Config::new().strict(true).buffer_size(MIB).trace("a.json")).unwrap();
        assert_eq!((all.strict(), all.buffer_size()), (true, Some(MIB)));
        assert_eq!(listed("CUHEAP_TRACE"), ("a.json".into(), Origin::Code));
        assert!(configure(Config::new().trace("")).is_err());
    });
}

#[test]
fn the_reserve_is_pinned_ahead_of_need_and_kept() {
    says(&with(PINNED, &[("CUHEAP_RESERVE", "100M")]), &[], || {
        assert_eq!(counters(Kind::Pinned).reserved, 100 * MIB);
        let blocks = [MIB, 30 * MIB, 60 * MIB].map(|len| filled(len, 1));
        assert!(
            blocks
                .iter()
                .all(|block| kind_of(block.as_ptr()) == Kind::Pinned)
        );
        drop(blocks);
        cuheap::trim();
        let pinned = counters(Kind::Pinned);
        assert_eq!((pinned.reserved, pinned.driver_calls), (100 * MIB, 1));
    });
}

#[test]
fn a_trace_that_is_only_switched_on_has_the_usual_name() {
    isolated(&[("CUHEAP_TRACE", "1")], || {
        assert_eq!(listed("CUHEAP_TRACE").0, "cuheap-%p.json");
    });
}
