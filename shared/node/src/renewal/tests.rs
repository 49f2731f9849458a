use jiff::Timestamp;
use keyrail_messages::follow::Followed;
use keyrail_runtime::clock::Simulated;
use keyrail_volume::Reason;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::*;
use crate::fixtures::{signed, trust, volume};

const FIRST_CA: (&str, i64, i64) = ("a", 0, 5000);

/// Its content is due after 100 s, and expires after 150. A letter of `script` decides each
/// question: it fails, is postponed, finds the content stale, or succeeds.
struct Scripted<'a> {
    script: std::str::Chars<'a>,
    held: Held,
    /// What the issuer has.
    sources: &'a str,
    log: &'a Mutex<Vec<String>>,
}

fn from_now() -> Times {
    let after = |seconds| Some(clock::now() + Duration::from_secs(seconds));
    Times {
        restart_at: None,
        renew_at: after(100),
        expires_at: after(150),
    }
}

impl Scripted<'_> {
    fn note(&self, what: &str) {
        // Rounded, since jitter takes up to a quarter off a retry's pause.
        let second = (clock::now().as_millisecond() + 999) / 1000;
        self.log.lock().push(format!("{what}@{second}"));
    }
}

impl Renewable for Scripted<'_> {
    type Facts = ();

    async fn facts(&mut self) -> Option<()> {
        Some(())
    }

    fn held(&self, (): &()) -> Held {
        self.held.clone()
    }

    async fn check(&mut self, (): &(), check: Check<'_>) -> Result<Freshness, NotServed> {
        self.note(if check.needs_password {
            "password"
        } else {
            "check"
        });
        Ok(match self.script.next() {
            Some('p') => Freshness::Postponed,
            Some('s') => Freshness::Stale,
            _ => Freshness::Current {
                sources: Some(self.sources.to_owned()),
                password: None,
                mode: None,
            },
        })
    }

    async fn renew(&mut self, (): &()) -> Result<(), Failure> {
        self.note("renew");
        if self.script.next() == Some('f') {
            return Err(Some(Notice::new(Reason::KeyrailUnavailable, "")));
        }
        self.held.times = from_now();
        Ok(())
    }

    async fn replace_trust(
        &mut self,
        (): &(),
        trust: &Trust,
        _: Option<Password>,
    ) -> Result<(), Failure> {
        self.note("trust");
        self.held.revision.set_trust(trust);
        Ok(())
    }

    fn report(&self, (): &(), outcome: Result<(), &Notice>) {
        self.log
            .lock()
            .extend(outcome.err().map(|_| "Event".to_owned()));
    }
}

/// What a volume does in 110 s, if after 10 s and after 20 s the issuer gives this answer.
async fn steps(
    script: &str,
    change: fn(&mut Held),
    sources: &str,
    cas: &[(&str, i64, i64)],
) -> String {
    let _clock = Simulated::start(Timestamp::UNIX_EPOCH);
    let (log, classes, own) = (
        Mutex::default(),
        Classes::default(),
        volume("tls", "shop", "tls"),
    );
    let revision = signed("a", &trust(1, &[FIRST_CA]));
    let mut held = Held::new(Some(own.class.clone()), from_now(), revision);
    change(&mut held);
    let scripted = Scripted {
        script: script.chars(),
        held,
        sources,
        log: &log,
    };
    let answering = async {
        for _ in 0..2 {
            sleep(Duration::from_secs(10)).await;
            let answer = Followed {
                sources: vec![Some(sources.to_owned())],
                trust: [(own.class.clone(), Some(trust(2, cas)))].into(),
                is_cut_off: false,
            };
            classes.note(std::slice::from_ref(&own), Some(answer));
        }
    };
    let keeping = keep_current(&classes, &own.pod, &own.volume, scripted);
    let both = async { tokio::join!(keeping, answering) };
    timeout(Duration::from_secs(109), both).await.unwrap_err();
    log.lock().join(" ")
}

#[tokio::test(start_paused = true)]
async fn a_volume_asks_the_issuer_only_when_it_is_due_or_its_sources_change() {
    for (script, sources, expected) in [
        ("", "1", "renew@100"),
        ("ff", "1", "renew@100 renew@101 Event renew@103"),
        ("", "2", "check@10 renew@100"),
        ("p", "2", "check@10 check@11 renew@100"),
        // The renewal comes from a replica that still has the old sources.
        ("s", "2", "check@10 renew@10 check@20"),
    ] {
        let steps = steps(script, |_| (), sources, &[FIRST_CA]).await;
        assert_eq!(steps, expected, "{script:?} {sources}");
    }
}

#[tokio::test(start_paused = true)]
async fn new_trust_is_written_once_and_with_no_question() {
    type Change = fn(&mut Held);
    let cases: [(Change, _); 4] = [
        (|_| (), "trust@10 renew@100"),
        (|it| it.renewal = Renewal::Restart, "renew@100"),
        (
            |it| it.pod_ips = vec![[192, 0, 2, 1].into()],
            "check@0 trust@10 renew@100",
        ),
        (
            |it| it.has_password_secret = true,
            "check@0 password@10 trust@10 check@20 renew@100",
        ),
    ];
    for (change, expected) in cases {
        let cas = [FIRST_CA, ("b", 2000, 9000)];
        assert_eq!(steps("", change, "1", &cas).await, expected);
    }
}
