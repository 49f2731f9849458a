use jiff::SignedDuration;
use keyrail_pki::{Authority, KeyType, stored};
use keyrail_volume::duration::DAY;
use serde_json::json;

use super::*;
use crate::{
    backend::auto_tls::{
        ca_secret::{self, LEDGER},
        vault::roots,
    },
    watches::ObjectData,
};

const HOUR: Duration = Duration::from_secs(3600);
const POLICY: RotationPolicy = RotationPolicy {
    lifetime: DAY.saturating_mul(365),
    retirement: HOUR,
    longest_allowed: DAY,
};

fn at(minute: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_mins(30_000_000 + minute)
}

fn ca(name: &str, minute: i64) -> Authority {
    Authority::generate(
        name,
        KeyType::P256,
        at(minute),
        at(minute) + POLICY.lifetime,
    )
    .unwrap()
}

fn root(name: &str) -> Observed {
    let certificate = ca(name, -100).certificate().clone();
    serde_json::from_value(json!({"certificate": certificate, "vault": "v", "issuer": name}))
        .unwrap()
}

/// A CA Secret, of a class whose certificates last an hour.
struct Secret {
    stored: ObjectData,
    is_generated: bool,
    rotation: Option<RotationRequest>,
}

impl Secret {
    fn with(own: Option<&Authority>, is_generated: bool) -> Self {
        let data = stored::rewrite(&Default::default(), own, |_| false).unwrap();
        Self {
            stored: ObjectData {
                data,
                ..ObjectData::default()
            },
            is_generated,
            rotation: None,
        }
    }

    fn cas(&self) -> Arc<Cas> {
        ca_secret::read(&self.stored).unwrap()
    }

    fn plan(&self, minute: i64, target: Option<&Observed>) -> Option<Plan> {
        let cas = self.cas();
        let is_new = |it: &&RotationRequest| cas.ledger.requests.get("class") != Some(&it.request);
        let planner = Planner {
            cas: &cas,
            policy: &POLICY,
            is_generated: self.is_generated,
            rotation: self
                .rotation
                .as_ref()
                .filter(is_new)
                .map(|it| ("class", it)),
            longest_in_use: &|| HOUR,
            now: at(minute),
        };
        planner.plan(target.cloned().map_or(Target::Secret, Target::Root), |_| {
            None
        })
    }

    /// Reconciles, and checks that one write is enough.
    fn settle(&mut self, minute: i64, target: Option<&Observed>) {
        let Some(mut plan) = self.plan(minute, target) else {
            return;
        };
        let successor = plan.new_ca.map(|times| {
            let ca = ca("new", minute);
            plan.ledger
                .cas
                .insert(ca.certificate().fingerprint(), times);
            ca
        });
        let is_dropped = |ca: &Authority| plan.dropped.contains(&ca.certificate().fingerprint());
        self.stored.data =
            stored::rewrite(&self.stored.data, successor.as_ref(), is_dropped).unwrap();
        roots::write(&mut self.stored.data, &plan.roots).unwrap();
        self.stored.metadata.annotations =
            Some([(LEDGER.to_owned(), json!(plan.ledger).to_string())].into());
        self.stored.last_write = at(minute);
        assert!(
            self.plan(minute, target).is_none(),
            "it would write again at {minute}"
        );
    }

    /// The CA that signs, and those that are trusted.
    fn state(&self, minute: i64) -> (String, Vec<String>) {
        let (cas, now) = (self.cas(), at(minute));
        let windows = cas.windows(self.is_generated);
        let names: Vec<_> = cas
            .certificates()
            .map(|it| it.subject().replace("CN=", ""))
            .collect();
        let signer = POLICY.choose(&windows, HOUR, now, || HOUR).unwrap();
        let trusted = names
            .iter()
            .zip(&windows)
            .filter(|(_, it)| POLICY.is_trusted(it, now));
        (
            names[signer.position].clone(),
            trusted.map(|(name, _)| name.clone()).collect(),
        )
    }

    fn withdraws(&self) -> Option<Timestamp> {
        self.cas().ledger.successor()?.1.withdraws
    }

    fn expect(&self, minute: i64, signer: &str, trusted: &[&str]) {
        let (found, bundle) = self.state(minute);
        assert_eq!(
            (&*found, bundle),
            (
                signer,
                Vec::from_iter(trusted.iter().map(|it| it.to_string()))
            ),
            "at {minute}"
        );
    }
}

#[test]
fn a_first_root_signs_at_once() {
    let mut secret = Secret::with(None, false);
    secret.settle(0, Some(&root("a")));
    secret.expect(0, "a", &["a"]);
}

#[test]
fn only_a_generated_key_leaves_the_secret_and_either_kind_comes_back() {
    for (is_generated, keys_left, back) in [(true, 0, "new"), (false, 1, "own")] {
        let (mut secret, a) = (Secret::with(Some(&ca("own", -1)), is_generated), root("a"));
        secret.settle(0, Some(&a));
        secret.expect(60, "own", &["own", "a"]);
        secret.expect(63, "a", &["own", "a"]);
        secret.settle(123, Some(&a));
        secret.expect(123, "a", &["a"]);
        assert_eq!(secret.cas().authorities.len(), keys_left);

        secret.settle(200, None);
        secret.expect(260, "a", &[back, "a"]);
        secret.expect(263, back, &[back, "a"]);
        secret.settle(323, None);
        secret.expect(323, back, &[back]);
        assert!(!secret.stored.data.contains_key(roots::LIST));
    }
}

#[test]
fn a_ledger_that_has_the_withdrawal_only_on_the_old_ca_keeps_it() {
    let (mut secret, a) = (Secret::with(Some(&ca("own", -1)), true), root("a"));
    secret.settle(0, Some(&a));
    let time = secret.withdraws().unwrap();
    let mut ledger = secret.cas().ledger.clone();
    ledger.cas.values_mut().for_each(|it| it.withdraws = None);
    secret.stored.metadata.annotations =
        Some([(LEDGER.to_owned(), json!(ledger).to_string())].into());
    secret.settle(123, Some(&a));
    assert_eq!(
        (secret.cas().ledger.cas.len(), secret.withdraws()),
        (1, Some(time))
    );
}

#[test]
fn a_move_that_is_called_off_gives_programs_no_more_than_a_step_to_drop_its_root() {
    let (mut secret, a) = (Secret::with(Some(&ca("own", -1)), true), root("a"));
    for (minute, target) in [(0, &a), (200, &a), (99_000, &root("b")), (99_010, &a)] {
        secret.settle(minute, Some(target));
    }
    let times = *secret.cas().ledger.successor().unwrap().1;
    assert_eq!(times.withdraws, Some(at(99_132)));
    let dropped_by = POLICY.dropped_by(times.signs_from, at(99_132));
    assert_eq!(dropped_by, at(99_133) + DAY);
}

#[test]
fn a_class_with_no_ca_to_go_back_to_stays_under_vault() {
    let mut secret = Secret::with(None, false);
    secret.settle(0, Some(&root("a")));
    secret.settle(10, None);
    secret.expect(1000, "a", &["a"]);
}

#[test]
fn no_move_begins_to_a_root_that_would_not_outlast_it() {
    // The move takes 122 minutes, and a root leaves the bundle an hour before its end.
    for (minutes_left, is_moving) in [(180, false), (185, true)] {
        let ending = Authority::generate("a", KeyType::P256, at(-100), at(minutes_left)).unwrap();
        let root = Observed {
            certificate: ending.certificate().clone(),
            ..root("a")
        };
        let secret = Secret::with(Some(&ca("own", -1)), true);
        assert_eq!(secret.plan(0, Some(&root)).is_some(), is_moving);
    }
}

#[test]
fn a_request_hurries_a_change_of_root_whichever_comes_first() {
    for (root_at, request_at) in [(10, 20), (20, 10)] {
        let (mut secret, a, b) = (Secret::with(None, false), root("a"), root("b"));
        secret.settle(0, Some(&a));
        for minute in [10, 20] {
            if minute == request_at {
                secret.rotation = Some(RotationRequest {
                    request: "1".to_owned(),
                    within: Ok(Some(HOUR / 6)),
                    is_open: true,
                    is_complete: false,
                });
            }
            let before: Vec<_> = secret.cas().names().collect();
            secret.settle(minute, Some(if minute < root_at { &a } else { &b }));
            // Or a volume that has both roots would not hear that its certificate ends early.
            assert!(minute < root_at || secret.cas().names().any(|it| !before.contains(&it)));
        }
        secret.expect(24, "a", &["a", "b"]);
        secret.expect(25, "b", &["a", "b"]);
        secret.expect(30, "b", &["b"]);
        // Pods are counted until they have dropped the old root, which outlasts its entry.
        secret.settle(31, Some(&b));
        assert_eq!(secret.withdraws(), Some(at(30)));
    }
}

/// Also when the administrator changes their mind in the middle of a move.
#[test]
fn any_two_valid_certificates_trust_each_other_through_random_moves() {
    let targets = [None, Some(root("a")), Some(root("b"))];
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut secret = Secret::with(Some(&ca("own", -100)), seed % 2 == 0);
        let (mut target, mut issued) = (&targets[0], Vec::<(i64, _)>::new());
        for minute in (0..1500).step_by(10) {
            if random.u8(..8) == 0 {
                target = &targets[random.usize(..3)];
            }
            secret.settle(minute, target.as_ref());
            let (cas, now) = (secret.cas(), at(minute));
            let windows = cas.windows(secret.is_generated);
            let choice = POLICY.choose(&windows, HOUR, now, || HOUR).unwrap();
            let all: Vec<_> = cas.certificates().map(Certificate::fingerprint).collect();
            let trusted = all
                .iter()
                .zip(&windows)
                .filter(|(_, it)| POLICY.is_trusted(it, now));
            let bundle: Vec<_> = trusted.map(|(ca, _)| ca.clone()).collect();
            let ends = minute + i64::try_from(choice.longest.min(HOUR).as_secs() / 60).unwrap();
            issued.retain(|(ends, _)| minute < *ends);
            issued.push((ends, (all[choice.position].clone(), bundle)));
            for (_, (signer, _)) in &issued {
                let is_trusted = issued
                    .iter()
                    .all(|(_, (_, bundle))| bundle.contains(signer));
                assert!(is_trusted, "at {minute} with seed {seed}");
            }
        }
    }
}
