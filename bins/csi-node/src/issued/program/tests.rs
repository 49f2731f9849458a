use keyrail_api::{pod::PodFacts, summary::CertificateSummary};
use keyrail_messages::follow::{Trust, Withdrawal};
use keyrail_volume::{
    keys,
    options::RenewalMode::{self, Auto, InPlace, Restart},
};
use proptest::{prelude::*, test_runner::RngSeed};
use serde_json::{Value, json};

use super::{rule::Case, trouble};
use crate::{
    issued::fixtures::{at, container, copy, pod, signed, trust},
    volumes::{Part, Record, Swap},
};

const SIGNAL: (&str, &str) = (keys::RELOAD_SIGNAL, "HUP");
const OLD_CA: (&str, i64, i64) = ("a", 0, 90_000);

/// One volume through time. Its program has read the first files.
struct Volume {
    record: Record,
    pod: PodFacts,
    trust: Option<Trust>,
    sends_signals: bool,
}

impl Volume {
    fn new(record: Record) -> Self {
        Self {
            record,
            pod: pod(&[container("main")], &[]),
            trust: None,
            sends_signals: true,
        }
    }

    fn with(self, containers: &[Value], options: &[(&str, &str)]) -> Self {
        let pod = pod(containers, options);
        Self { pod, ..self }
    }

    fn swap(&mut self, part: Part, second: i64, change: impl FnOnce(&mut Record)) {
        let (old, mut holding) = (self.record.clone(), self.record.holding.clone());
        change(&mut self.record);
        holding.note_swap(
            part,
            (&old, &self.record),
            &[[192, 0, 2, 1].into()],
            at(second),
        );
        self.record.holding = holding;
        self.record.swap = Some(Swap {
            at: at(second),
            ..Swap::default()
        });
    }

    /// At 2,000 s, to a certificate that expires at 5,000.
    fn renewed(mut self) -> Self {
        self.swap(Part::Key, 2000, |it| {
            (it.times.renew_at, it.times.expires_at) = (Some(at(4000)), Some(at(5000)));
        });
        self
    }

    fn write_trust(&mut self, trust: Trust) {
        let second = trust.revision.as_of.as_second();
        self.swap(Part::Trust, second, |it| it.revision.set_trust(&trust));
        self.trust = Some(trust);
    }

    fn read(&mut self, part: Part) {
        self.record.holding.part_mut(part).note_open();
    }

    /// Its restart time, advice and trouble at this second.
    fn at(&mut self, second: i64) -> String {
        let case = Case {
            record: &self.record,
            pod: &self.pod,
            trust: self.trust.as_ref(),
            sends_signals: self.sends_signals,
            has_just_started: false,
            chance: 1.0,
            now: at(second),
        };
        let advice = case.verdict().apply_to(&mut self.record);
        let restart = self.record.restart_at();
        let restart = restart.map(|it| format!("restart@{}", (it.as_millisecond() + 1) / 1000));
        let notices = advice
            .into_iter()
            .chain(trouble(&self.record, &self.pod, at(second)));
        Vec::from_iter(restart.into_iter().chain(notices.map(|it| it.reason))).join(" ")
    }
}

#[test]
fn an_unread_certificate_ends_in_a_restart_or_a_warning() {
    let planned = "restart@2500 RestartPlanned";
    for (mode, expected) in [
        (
            Some(Auto),
            [
                "",
                planned,
                "restart@2500 ProgramOutdated",
                "restart@2500 CertificateExpired",
            ],
        ),
        (
            Some(InPlace),
            ["", "", "ProgramOutdated", "CertificateExpired"],
        ),
    ] {
        let mut volume = Volume::new(signed(mode)).renewed();
        assert_eq!([2199, 2200, 2751, 3001].map(|it| volume.at(it)), expected);
        volume.read(Part::Key);
        assert_eq!(volume.at(3002), "");
    }
    // Until an issuer has named the mode, it may be `in-place`.
    let mut upgraded = Volume::new(signed(Some(Auto))).renewed();
    upgraded.record.mode = None;
    assert_eq!(upgraded.at(2500), "ProgramOutdated");
}

#[test]
fn a_program_that_never_opened_its_files_holds_nothing() {
    let mut record = signed(Some(Auto));
    record.holding.key.is_unopened = true;
    let mut volume = Volume::new(record).renewed();
    assert_eq!(volume.at(3001), "");
    volume.read(Part::Key);
    volume.swap(Part::Key, 4000, |it| it.times.expires_at = Some(at(7000)));
    assert_eq!(volume.at(4200), "restart@4500 RestartPlanned");
}

#[test]
fn a_read_counts_only_if_it_must_have_been_the_programs() {
    let (main, sidecar) = (container("main"), container("sidecar"));
    let (mut probed, mut sub_path) = (main.clone(), main.clone());
    probed["readinessProbe"] = json!({"exec": {"command": ["cat", "/tls/tls.key"]}});
    sub_path["volumeMounts"][0]["subPath"] = "tls.key".into();
    let (one, two) = (&[main.clone()][..], &[main, sidecar][..]);
    let only_main = [SIGNAL, (keys::RELOAD_CONTAINER, "main")];
    for (number, (mode, containers, options, told, counts)) in [
        (Auto, one, &[][..], &[][..], true),
        (Auto, one, &[SIGNAL], &[], true),
        (Auto, two, &[], &[], false),
        (InPlace, two, &[], &[], true),
        (Auto, two, &[SIGNAL], &["main"], false),
        (Auto, two, &[SIGNAL], &["main", "sidecar"], true),
        (Auto, two, &only_main, &["main"], true),
        (
            Auto,
            two,
            &[SIGNAL, (keys::RELOAD_CONTAINER, "absent")],
            &[],
            false,
        ),
        (Auto, &[probed], &[], &[], false),
        (Auto, &[sub_path.clone()], &[], &[], false),
        (InPlace, &[sub_path], &[], &[], false),
    ]
    .into_iter()
    .enumerate()
    {
        let mut volume = Volume::new(signed(Some(mode)))
            .with(containers, options)
            .renewed();
        volume.record.swap.as_mut().unwrap().signalled =
            told.iter().map(ToString::to_string).collect();
        volume.read(Part::Key);
        assert_eq!(volume.at(2600).is_empty(), counts, "case {number}");
        assert_eq!(
            volume.record.restart_at().is_some(),
            !counts && mode == Auto,
            "case {number}"
        );
    }
}

#[test]
fn a_signal_that_is_unavailable_or_unheeded_falls_back_to_a_restart() {
    for (containers, sends_signals) in [
        (&[container("main")][..], false),
        (&[container("main")], true),
    ] {
        let mut volume = Volume::new(signed(Some(Auto)))
            .with(containers, &[SIGNAL])
            .renewed();
        volume.sends_signals = sends_signals;
        assert_eq!(volume.at(2200), "restart@2500 RestartPlanned");
        assert_eq!(volume.at(2800), "restart@2500 ReloadFailed");
    }
    // Only an init container mounts it.
    let mut volume = Volume::new(signed(Some(Auto)))
        .with(&[], &[SIGNAL])
        .renewed();
    assert_eq!(volume.at(2200), "restart@2500 RestartPlanned");
}

#[test]
fn new_names_are_a_cause_and_the_pods_own_address_is_none() {
    let named = |names: &[&str]| {
        let summary = json!({"names": names, "issuer": "", "expiresAt": at(0)});
        serde_json::from_value::<CertificateSummary>(summary).ok()
    };
    for (name, expected) in [("192.0.2.1", "restart@2500"), ("192.0.2.9", "restart@910")] {
        let mut volume = Volume::new(signed(Some(Auto)));
        volume.record.certificate = named(&["web"]);
        volume.swap(Part::Key, 10, |it| {
            (it.certificate, it.times.expires_at) = (named(&["web", name]), Some(at(3010)));
        });
        assert!(volume.at(2200).starts_with(expected), "{name}");
    }
}

/// The successor `b` is published at 100 s and signs from 300. The old CA goes at 500.
fn hurried(as_of: i64) -> Trust {
    let both = [("a", 0, 500), ("b", 300, 90_000)];
    let mut trust = trust(as_of, &both[usize::from(as_of >= 500)..]);
    let successor = trust.cas.last_mut().unwrap();
    successor.is_forced = true;
    successor.withdrawal = Some(Withdrawal {
        at: at(500),
        dropped_by: at(700),
    });
    trust
}

#[test]
fn each_step_of_a_hurried_rotation_has_its_deadline() {
    let mut volume = Volume::new(signed(Some(Auto)));
    volume.write_trust(hurried(100));
    assert_eq!(volume.at(140), "restart@200 RestartPlanned");
    volume.read(Part::Trust);
    assert_eq!(volume.at(141), "");

    volume.swap(Part::Key, 320, |it| {
        it.revision.signed.as_mut().unwrap().signer = Some("b".to_owned());
        it.times.expires_at = Some(at(3320));
    });
    assert_eq!(volume.at(356), "restart@410 RestartPlanned");
    volume.read(Part::Key);
    assert_eq!(volume.at(357), "");

    volume.write_trust(hurried(500));
    assert_eq!(volume.at(540), "restart@600 RestartPlanned");
    assert_eq!(volume.record.holding.dropped, None);
    volume.read(Part::Trust);
    assert_eq!(
        (volume.at(541), volume.record.holding.dropped),
        (String::new(), Some(at(500)))
    );
}

#[test]
fn a_ca_that_retires_by_age_restarts_nobody_and_another_root_does() {
    let mut volume = Volume::new(signed(Some(Auto)));
    volume
        .record
        .revision
        .set_trust(&trust(0, &[("old", 0, 100), OLD_CA]));
    volume.write_trust(trust(100, &[OLD_CA]));
    assert_eq!(volume.at(1999), "");
    let mut with_root = trust(200, &[OLD_CA]);
    with_root.revision.digest += " and a partner's root";
    volume.write_trust(with_root);
    assert!(volume.at(1000).starts_with("restart@1100"));
}

#[test]
fn a_restart_volume_goes_before_a_ca_signs_that_it_lacks_and_once_its_own_is_withdrawn() {
    for (known, news, expected) in [
        (
            trust(0, &[OLD_CA]),
            hurried(100),
            "restart@200 RestartHastened",
        ),
        (hurried(100), hurried(500), "restart@600 RestartHastened"),
        (
            trust(0, &[OLD_CA]),
            trust(100, &[OLD_CA, ("b", 2000, 99_000)]),
            "restart@1500",
        ),
    ] {
        let mut volume = Volume::new(signed(None));
        volume.record.times.restart_at = Some(at(1500));
        volume.record.revision.set_trust(&known);
        let now = news.revision.as_of.as_second();
        volume.trust = Some(news);
        assert_eq!(volume.at(now), expected);
        assert_eq!(volume.record.holding.dropped, None);
    }
}

#[test]
fn an_adopted_keystore_is_restarted_for_a_ca_that_is_replaced_outright() {
    for (first_seen, expected) in [
        (OLD_CA, ""),
        (("b", 50, 90_000), "restart@150 RestartHastened"),
    ] {
        let mut volume = Volume::new(copy(None));
        volume.record.times.renew_at = Some(at(60_000));
        volume.trust = Some(trust(100, &[first_seen]));
        volume.at(100);
        assert_eq!(volume.at(101), expected);
        // Its certificate says that it was made long before.
        volume.trust = Some(trust(200, &[("c", -999, 90_000)]));
        volume.at(200);
        assert!(volume.record.restart_at().is_some_and(|it| it <= at(250)));
    }
}

#[test]
fn a_changed_copy_restarts_its_pod_if_it_expires_or_that_was_asked_for() {
    for (mode, expires_at, expected) in [
        (
            Some(Restart),
            None,
            ["restart@100 RestartHastened", "restart@100"],
        ),
        (None, None, ["FilesChanged", "FilesChanged"]),
        (Some(Auto), None, ["", "FilesChanged"]),
        (Some(InPlace), None, ["", "FilesChanged"]),
        (
            None,
            Some(500),
            ["restart@300 RestartHastened", "restart@300"],
        ),
        (Some(Auto), Some(500), ["", "restart@300 RestartPlanned"]),
        (Some(Auto), Some(9_000_000), ["", ""]),
    ] {
        let mut volume = Volume::new(copy(mode));
        volume.record.times.expires_at = expires_at.map(at);
        volume.swap(Part::Key, 100, |it| {
            it.times.expires_at = expires_at.map(|it| at(it + 1000))
        });
        assert_eq!(
            [100, 200].map(|it| volume.at(it)),
            expected,
            "{mode:?} {expires_at:?}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(29), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_unread_swap_ends_in_silence_and_only_in_place_never_restarts(
        mode in prop::sample::select(vec![None, Some(Auto), Some(InPlace), Some(Restart)]),
        expires_at in prop::option::of(0..100_000_i64),
        is_signed: bool,
        containers in 0..3_usize,
        swapped_at in 0..100_000_i64,
    ) {
        let mode: Option<RenewalMode> = mode;
        let mut record = if is_signed { signed(mode) } else { copy(mode) };
        record.times.expires_at = expires_at.map(at).or(record.times.expires_at);
        let has_expiry = record.times.expires_at.is_some();
        let mut volume = Volume::new(record).with(&["a", "b"].map(container)[..containers], &[]);
        volume.swap(Part::Key, swapped_at, |it| it.times.expires_at = has_expiry.then(|| at(200_000)));
        prop_assert_ne!(volume.at(101_000), "");
        let restarts = mode != Some(InPlace) && (has_expiry || mode == Some(Restart));
        prop_assert_eq!(volume.record.restart_at().is_some(), restarts);
    }
}
