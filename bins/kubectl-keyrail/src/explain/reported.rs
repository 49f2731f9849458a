//! What a Pod's Events say of its volumes now. An Event outlives its cause, so each is weighed by
//! its age, by later Events and by what the objects show.

use jiff::{SignedDuration, Timestamp};
use keyrail_volume::{Detail, Effect, Reason, Step};

use crate::{
    events::Reported,
    output::{Finding, State},
};

/// csi-node repeats a lasting cause every 10 minutes, and the kubelet may pause for 2 more.
const CURRENT_FOR: SignedDuration = SignedDuration::from_mins(15);
/// The kubelet repeats a failure every 2 minutes, and at worst every 5.
const KUBELET_CURRENT_FOR: SignedDuration = SignedDuration::from_mins(6);

/// A reason of a newer release may stop a mount.
fn effect(event: &Reported) -> Effect {
    match event.known_reason().map(Reason::effect) {
        None | Some(Effect::Status) => Effect::Blocks(Step::Class),
        Some(effect) => effect,
    }
}

/// csi-node gives this reason as advice at the mount, and as trouble after the restart time.
fn is_overdue_sub_path(event: &Reported) -> bool {
    event.is(Reason::SubPathMount) && event.has(Detail::Overdue)
}

/// One Pod's Events, newest first.
pub struct PodEvents {
    pub events: Vec<Reported>,
    pub now: Timestamp,
    pub is_scheduled: bool,
}

impl PodEvents {
    fn is_within(&self, event: &Reported, age: SignedDuration) -> bool {
        self.now.duration_since(event.time) < age
    }

    fn of<'a>(&'a self, volume: Option<&str>) -> impl Iterator<Item = &'a Reported> {
        let events = self.events.iter();
        events.filter(move |event| event.is_keyrails() && event.volume.as_deref() == volume)
    }

    /// What last kept the volume from being mounted.
    pub fn obstacle(&self, volume: &str) -> Option<&Reported> {
        let is_obstacle = |event: &&Reported| {
            event.is_warning && matches!(effect(event), Effect::Blocks(_) | Effect::Delays(_))
        };
        let newest = self.of(Some(volume)).find(is_obstacle)?;
        // The provisioner's part is over when the Pod has a node.
        let is_current = match newest.component.as_str() {
            "keyrail-provisioner" => !self.is_scheduled,
            _ => self.is_within(newest, CURRENT_FOR),
        };
        is_current.then_some(newest)
    }

    /// The worst that has happened to a mounted volume since it was last in order.
    pub fn trouble(&self, volume: &str) -> Option<&Reported> {
        let current = || {
            self.of(Some(volume)).take_while(|event| {
                !event.is(Reason::VolumeRecovered) && self.is_within(event, CURRENT_FOR)
            })
        };
        current()
            .filter(|event| effect(event) == Effect::Trouble)
            .min_by_key(|event| event.known_reason())
            .or_else(|| current().find(|event| is_overdue_sub_path(event)))
    }

    /// When its present trouble was first reported.
    pub fn trouble_since(&self, volume: &str) -> Option<Timestamp> {
        self.trouble(volume)?;
        let unended = self
            .of(Some(volume))
            .take_while(|it| !it.is(Reason::VolumeRecovered));
        let troubles =
            unended.filter(|it| effect(it) == Effect::Trouble || is_overdue_sub_path(it));
        troubles.map(|it| it.time).min()
    }

    /// The newest recent warning of each reason: for a volume, or with `None` for the whole Pod.
    pub fn advice(&self, volume: Option<&str>) -> Vec<Finding> {
        // Each misspelt key has its own.
        let is_other = |one: &Reported, other: &Reported| {
            one.reason != other.reason
                || (one.is(Reason::UnknownOption) && one.message != other.message)
        };
        let mut newest: Vec<&Reported> = Vec::new();
        for event in self.of(volume) {
            // No later Event ends this one, and the program cannot open its files.
            let is_current =
                event.is(Reason::UnreadableFiles) || self.is_within(event, CURRENT_FOR);
            if effect(event) == Effect::Advice
                // A restart that is on time is no fault, and a read calls it off with no Event.
                && !event.is(Reason::RestartPlanned)
                && !is_overdue_sub_path(event)
                && is_current
                && newest.iter().all(|it| is_other(it, event))
            {
                newest.push(event);
            }
        }
        let warning = |event: &Reported| Finding::new("events", State::Warning, &event.message);
        newest.into_iter().map(warning).collect()
    }

    /// The kubelet's own word, for any volume of any driver.
    pub fn failed_mount(&self) -> Option<&Reported> {
        self.events.iter().find(|event| {
            // The first passes by itself, and the second names no cause.
            let is_noise = [
                "no relationship found between node",
                "Unable to attach or mount volumes",
            ]
            .iter()
            .any(|words| event.message.contains(words));
            event.reason == "FailedMount" && !is_noise && self.is_within(event, KUBELET_CURRENT_FOR)
        })
    }
}

/// Puts an obstacle among a volume's steps, unless they have a fault of their own or disprove it.
/// `describe` is the command that shows the Pod's Events.
pub fn add_obstacle(steps: &mut Vec<Finding>, event: &Reported, describe: &str) {
    let (Effect::Blocks(step) | Effect::Delays(step)) = effect(event) else {
        return;
    };
    let (step, fix) = match step {
        Step::Bus => ("bus", "kubectl keyrail doctor"),
        Step::Class => ("class", describe),
        Step::Listener => ("listener", describe),
        Step::Node => ("node", describe),
        Step::Provider => ("provider", describe),
        Step::Files => ("files", describe),
    };
    let is_checked = steps
        .iter()
        .any(|it| it.subject == step && it.state == State::Ok);
    // These are states of a class or a listener, which their steps have just looked at.
    let is_visible = match event.known_reason() {
        Some(
            Reason::WaitingForClass
            | Reason::WaitingForCa
            | Reason::CaLost
            | Reason::WaitingForListener,
        ) => true,
        Some(Reason::NotAllowed) => event.has(Detail::NamespaceNotAdmitted),
        _ => false,
    };
    if (is_checked && is_visible) || steps.iter().any(|it| it.state == State::Stuck) {
        return;
    }
    let finding = match effect(event) {
        Effect::Delays(_) => Finding::new(step, State::Waiting, &event.message),
        _ => Finding::stuck(step, &event.message, fix),
    };
    match steps.iter_mut().find(|it| it.subject == step) {
        Some(place) => *place = finding,
        None => steps.insert(steps.len().saturating_sub(1), finding),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{NOW, at};

    const RECOVERED: &str = Reason::VolumeRecovered.name();

    fn event(reason: &str, age: i64) -> Reported {
        Reported {
            component: "keyrail-csi-node".to_owned(),
            is_warning: reason != RECOVERED,
            reason: reason.to_owned(),
            volume: Some("tls".to_owned()),
            message: reason.to_owned(),
            time: at(-age),
            ..Reported::default()
        }
    }

    fn events(newest_first: &[(&str, i64)]) -> PodEvents {
        PodEvents {
            events: newest_first
                .iter()
                .map(|(reason, age)| event(reason, *age))
                .collect(),
            now: NOW,
            is_scheduled: true,
        }
    }

    #[test]
    fn the_obstacle_is_the_newest_recent_event_that_stops_a_mount() {
        let cases: [(&[_], _); 4] = [
            (
                &[("KerberosFailed", 5), ("WaitingForKdc", 9)],
                Some("KerberosFailed"),
            ),
            (
                &[("UnknownOption", 5), ("FromNextRelease", 9)],
                Some("FromNextRelease"),
            ),
            (&[("UnreadableFiles", 5)], None),
            (&[("KerberosFailed", 1000)], None),
        ];
        for (given, reason) in cases {
            let events = events(given);
            assert_eq!(
                events.obstacle("tls").map(|it| &*it.reason),
                reason,
                "{given:?}"
            );
            assert!(events.obstacle("other").is_none());
        }
    }

    #[test]
    fn the_provisioners_word_holds_until_the_pod_has_a_node() {
        let mut events = events(&[("WaitingForSecret", 3000)]);
        events.events[0].component = "keyrail-provisioner".to_owned();
        assert!(events.obstacle("tls").is_none());
        events.is_scheduled = false;
        assert!(events.obstacle("tls").is_some());
    }

    #[test]
    fn trouble_is_the_worst_since_the_last_recovery() {
        let cases: [(&[_], _); 4] = [
            (
                &[("RenewalFailed", 5), ("CertificateExpired", 9)],
                Some("CertificateExpired"),
            ),
            (&[(RECOVERED, 5), ("CertificateExpired", 9)], None),
            (
                &[
                    ("RenewalFailed", 1),
                    (RECOVERED, 5),
                    ("CertificateExpired", 9),
                ],
                Some("RenewalFailed"),
            ),
            (&[("RenewalFailed", 1000)], None),
        ];
        for (given, reason) in cases {
            assert_eq!(
                events(given).trouble("tls").map(|it| &*it.reason),
                reason,
                "{given:?}"
            );
        }
    }

    #[test]
    fn trouble_has_lasted_since_its_first_event_after_the_last_recovery() {
        let given = [
            ("RenewalFailed", 5),
            ("RenewalOverdue", 21),
            ("VolumeRecovered", 99),
            ("RenewalFailed", 658),
        ];
        assert_eq!(events(&given).trouble_since("tls"), Some(at(-21)));
        assert_eq!(events(&given[2..]).trouble_since("tls"), None);
    }

    #[test]
    fn an_event_counts_only_where_the_objects_say_nothing_better() {
        for (reason, class, stands_at, detail) in [
            ("NameNotPermitted", State::Ok, "class", "NameNotPermitted"),
            ("WaitingForCa", State::Unknown, "class", "WaitingForCa"),
            ("WaitingForCa", State::Ok, "files", "object"),
            ("KeyrailUnavailable", State::Stuck, "class", "object"),
            ("KeyrailUnavailable", State::Ok, "bus", "KeyrailUnavailable"),
            ("WaitingForKdc", State::Ok, "class", "WaitingForKdc"),
            ("WriteFailed", State::Ok, "files", "WriteFailed"),
        ] {
            let mut steps = vec![
                Finding::new("class", class, "object"),
                Finding::new("files", State::Waiting, "object"),
            ];
            add_obstacle(&mut steps, &event(reason, 0), "describe");
            let step = crate::explain::standing(&steps).unwrap();
            assert_eq!(
                (&*step.subject, &*step.detail),
                (stands_at, detail),
                "{reason} {class:?}"
            );
        }
    }
}
