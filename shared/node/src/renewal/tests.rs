use jiff::Timestamp;
use keyrail_runtime::clock::Simulated;
use keyrail_volume::Reason;
use parking_lot::Mutex;
use tokio::time::timeout;

use super::*;

/// Its content is due after 100 s, and expires after 1,000. A letter of `script` decides each
/// attempt: it fails, is postponed for 7 s, or is done.
struct Scripted<'a> {
    script: std::str::Chars<'a>,
    times: Times,
    log: &'a Mutex<Vec<String>>,
}

fn from_now() -> Times {
    let after = |seconds| Some(clock::now() + Duration::from_secs(seconds));
    Times {
        restart_at: None,
        renew_at: after(100),
        expires_at: after(1000),
    }
}

impl Renewable for Scripted<'_> {
    type Facts = ();

    async fn facts(&mut self) -> Option<()> {
        Some(())
    }

    fn held(&self, (): &()) -> Held {
        Held {
            class: None,
            times: self.times,
            is_whole: true,
        }
    }

    async fn attempt(&mut self, (): &(), _: &mut Patience) -> Result<Attempted, Option<Notice>> {
        // Rounded, since jitter takes up to a quarter off a retry's pause.
        let second = (clock::now().as_millisecond() + 999) / 1000;
        self.log.lock().push(second.to_string());
        match self.script.next() {
            Some('f') => Err(Some(Notice::new(Reason::KeyrailUnavailable, ""))),
            Some('p') => Ok(Attempted::Postponed(Duration::from_secs(7))),
            _ => {
                if self.held(&()).is_due() {
                    self.times = from_now();
                }
                Ok(Attempted::Done)
            }
        }
    }

    fn report(&self, (): &(), _: &Notice) {
        self.log.lock().push("Event".to_owned());
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_come_when_due_in_rounds_after_failures_and_on_a_reconnect() {
    // The first check is after 2 s, the round after 150, and the bus reconnects after 170.
    for (script, expected) in [
        ("", "2 100 150 170"),
        ("p", "2 9 100 150 170"),
        ("f", "2 3 100 150 170"),
        ("dff", "2 100 101 Event 103 150 170"),
    ] {
        let _clock = Simulated::start(Timestamp::UNIX_EPOCH);
        let (log, (bus, connections)) = (Mutex::default(), watch::channel(()));
        let schedule = Schedule {
            rounds: &Rounds::new(Duration::from_secs(300), 0.5),
            connections,
            namespace: &"shop".parse().unwrap(),
            first_check: Duration::from_secs(2),
            patience: Patience::default(),
        };
        let volume = Scripted {
            script: script.chars(),
            times: from_now(),
            log: &log,
        };
        let reconnect = async {
            sleep(Duration::from_secs(170)).await;
            bus.send_replace(());
        };
        let both = async { tokio::join!(schedule.keep_current(volume), reconnect) };
        timeout(Duration::from_secs(190), both).await.unwrap_err();
        assert_eq!(log.lock().join(" "), expected, "{script:?}");
    }
}
