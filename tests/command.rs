//! The `cuheap` command, as a user runs it.

use std::process::Command;

use cuheap_support::{managed_allowed, on_simulator, skip};
use serde_json::Value;

cuheap_support::init!();

/// The self-test's checks of the managed policy, as JSON strings.
const OF_MANAGED_POLICY: [&str; 5] = [
    "\"the managed policy\"",
    "\"linked launches\"",
    "\"advice\"",
    "\"a fork of a managed heap\"",
    "\"exit with a managed heap\"",
];

struct Run {
    status: i32,
    stdout: String,
}

impl Run {
    fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stdout)
    }

    /// The names of the self-test's checks that have `status`.
    fn checks(&self, status: &str) -> Vec<String> {
        let checks = self.json()["checks"].as_array().unwrap().clone();
        let chosen = checks.iter().filter(|check| check["status"] == status);
        chosen.map(|check| check["name"].to_string()).collect()
    }
}

fn run_bare(arguments: &[&str], variables: &[(&str, &str)]) -> Run {
    let program = std::env::var("CARGO_BIN_EXE_cuheap").unwrap();
    let mut command = Command::new(program);
    command.args(arguments).envs(variables.iter().copied());
    let output = command.output().unwrap();
    Run {
        status: output.status.code().expect("no signal"),
        stdout: String::from_utf8(output.stdout).unwrap(),
    }
}

/// Runs the command on the driver that this process uses.
fn run(arguments: &[&str], variables: &[(&str, &str)]) -> Run {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let simulator = maps.lines().find(|line| line.ends_with("libcuheap_sim.so"));
    let preload = simulator.map(|line| ("LD_PRELOAD", &line[line.find('/').unwrap()..]));
    run_bare(arguments, &[variables, preload.as_slice()].concat())
}

#[test]
fn the_doctor_shows_gpus_policies_settings_and_speeds() {
    let doctor = run(&["doctor", "--json"], &[("CUHEAP_MIN_SIZE", " 1.5 MiB ")]);
    let report = doctor.json();
    assert_eq!((doctor.status, &report["problem"]), (0, &Value::Null));
    assert!(report["driver"]["cuda"].is_string());
    assert!(report["gpus"][0]["memory_bytes"].as_u64().unwrap() > 0);
    let kind_under = |index: usize| &report["policies"][index]["kind"];
    assert_eq!(
        [0, 2, 3, 4].map(kind_under),
        ["plain", "pinned", "pinned", "plain"]
    );
    let settings = report["settings"].as_array().unwrap();
    let min_size = settings.iter().find(|s| s["name"] == "CUHEAP_MIN_SIZE");
    assert_eq!(min_size.unwrap()["origin"], "environment");
    assert!(
        report["copies"][1]["path"]
            .as_str()
            .unwrap()
            .contains("staged")
    );
    assert!(report["copies"][2]["down_gb_s"].as_f64().unwrap() > 0.0);
}

#[test]
fn the_selftest_passes_and_leaves_managed_memory_alone() {
    let selftest = run(&["selftest", "--json"], &[("CUHEAP_POLICY", "pinned")]);
    assert_eq!(selftest.status, 0, "{}", selftest.stdout);
    assert!(selftest.checks("passed").len() >= 12);
    let skipped = selftest.checks("skipped").join(" ");
    assert!(skipped.contains("Managed box") && skipped.contains("managed Vec"));
    assert!(OF_MANAGED_POLICY.iter().all(|name| skipped.contains(name)));
}

#[test]
fn the_selftest_covers_managed_memory_and_two_gpus_when_it_can() {
    if !managed_allowed() {
        return skip("needs managed memory");
    }
    let selftest = run(
        &["selftest", "--managed", "--json"],
        &[("CUHEAP_SIM_GPUS", "2")],
    );
    assert_eq!(selftest.status, 0, "{}", selftest.stdout);
    assert!(selftest.checks("skipped").len() <= usize::from(!on_simulator()));
    let passed = selftest.checks("passed").join(" ");
    assert!(OF_MANAGED_POLICY.iter().all(|name| passed.contains(name)));
}

#[test]
fn the_checks_of_the_managed_policy_fail_where_the_driver_does() {
    if !on_simulator() {
        return skip("needs the simulator");
    }
    for (refused, failed) in [
        ("cuMemAllocManaged=801", &OF_MANAGED_POLICY[..]),
        ("cuMemAdvise=1", &OF_MANAGED_POLICY[2..3]),
    ] {
        let arguments = ["selftest", "--managed", "--json"];
        let selftest = run(&arguments, &[("CUHEAP_SIM_REFUSE", refused)]);
        let mut found = selftest.checks("failed");
        found.retain(|name| OF_MANAGED_POLICY.contains(&name.as_str()));
        assert_eq!(found, failed, "{}", selftest.stdout);
        assert_eq!(selftest.status, 1);
    }
}

#[test]
fn a_failed_check_gives_status_1_and_its_cause() {
    let selftest = run(&["selftest"], &[("CUHEAP_PINNED_LIMIT", "0")]);
    assert_eq!(selftest.status, 1);
    assert!(
        selftest.stdout.contains("CUHEAP_PINNED_LIMIT"),
        "{}",
        selftest.stdout
    );
}

#[test]
fn a_missing_gpu_gives_status_3_and_is_explained() {
    for command in ["doctor", "selftest"] {
        let report = run(&[command], &[("CUHEAP_DEVICE", "99")]);
        assert_eq!(report.status, 3, "{}", report.stdout);
        assert!(report.stdout.contains("no GPU 99"), "{}", report.stdout);
    }
}

#[test]
fn a_missing_driver_gives_status_3_and_is_explained() {
    if run_bare(&["doctor", "--json"], &[]).json()["driver"].is_object() {
        return skip("this machine has a driver");
    }
    for command in ["doctor", "selftest"] {
        let report = run_bare(&[command, "--json"], &[]);
        assert_eq!(report.status, 3);
        assert!(
            report.json()["problem"]
                .as_str()
                .unwrap()
                .contains("driver")
        );
    }
}

#[test]
fn an_unknown_command_gives_status_2() {
    assert_eq!(run_bare(&["docter"], &[]).status, 2);
}
