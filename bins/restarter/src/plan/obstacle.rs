//! Why a Pod stays beyond its restart time, in the words of its Event.

use std::fmt;

use jiff::Timestamp;
use keyrail_volume::ObjectName;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Obstacle {
    Terminating(ObjectName),
    Stuck(ObjectName),
    Unready(ObjectName),
    TooFew {
        has: usize,
        wants: usize,
    },
    /// This Pod of its StatefulSet has a lower number, and is down.
    Lower(ObjectName),
    /// Its node has this taint.
    Taint(String),
    NoIssuer,
    /// With the reason that its node gives.
    NoVolume(String),
    NoSurge,
    /// Its successor is not ready. With the time shortly before which it goes all the same.
    Successor(Option<Timestamp>),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const STAYS: &str = "It stays until a new Pod could start, or its certificate expires";
        match self {
            Self::Terminating(pod) => write!(f, "Pod {pod} of its workload is still terminating"),
            Self::Stuck(pod) => write!(
                f,
                "Pod {pod} of its workload is stuck terminating: mend or delete its node"
            ),
            Self::Unready(pod) => {
                write!(f, "Pod {pod} of its workload is not ready: mend that one")
            }
            Self::TooFew { has, wants } => write!(
                f,
                "its workload has {has} of {wants} Pods: see its controller's Events"
            ),
            Self::Lower(pod) => write!(
                f,
                "its StatefulSet would not replace it while Pod {pod} is not ready: mend that one"
            ),
            Self::Taint(key) => write!(
                f,
                "its DaemonSet would not replace it, since its node has the taint {key}: tolerate that, or delete the Pod"
            ),
            Self::NoIssuer => write!(f, "no issuer of Keyrail is ready. {STAYS}"),
            Self::NoVolume(reason) => write!(
                f,
                "a new Pod would not get its volumes ({reason}): see its Event RenewalFailed. {STAYS}"
            ),
            Self::NoSurge => f.write_str(
                "it is the only ready Pod of its Deployment, which cannot start a successor beside it now: \
                 see whether a rollout is stuck, and the Event RestartBlocked",
            ),
            Self::Successor(time) => {
                f.write_str(
                    "its successor has not become ready beside it, as for lack of quota or of a volume: \
                     see that Pod's or the ReplicaSet's Events. ",
                )?;
                match time {
                    Some(time) => write!(f, "It will be evicted shortly before {time:.0}"),
                    None => f.write_str("It stays until then, or until you delete it"),
                }
            }
        }
    }
}
