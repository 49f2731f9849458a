//! What to write to a `postgresql` next.
//!
//! From 2.0 the operator abandons a creation or an update if anyone else writes to the object
//! meanwhile. So a cluster is left alone until the operator has failed at it.
//!
//! To *mark* a cluster is to label it as waiting. To *hold* it is to make the operator skip it (see
//! [`super::hold`]). To *prompt* is to change an annotation, so that the operator tries again.

use jiff::Timestamp;
use keyrail_api::gate::{HELD_LABEL, PROMPTED_ANNOTATION};
use serde_json::{Value, json};

use super::hold::CloneSource;

/// The value of the held label. It records that a prompt is due, even if the gate restarts.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Mark {
    /// The cluster never ran. Its status cannot tell us: the operator uses the same failed states
    /// for both.
    New,
    /// The cluster has run before.
    Ran,
    /// Only its backup job waits.
    Backups,
}

impl Mark {
    pub fn of(label: &str) -> Self {
        [Self::New, Self::Backups]
            .into_iter()
            .find(|mark| mark.label() == label)
            .unwrap_or(Self::Ran)
    }

    pub fn label(self) -> &'static str {
        match self {
            Self::New => "new",
            Self::Ran => "true",
            Self::Backups => "backups",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClusterState {
    pub mark: Option<Mark>,
    pub is_held: bool,
    /// It may have Pods, so that a new StatefulSet would replace an old one.
    pub has_run: bool,
    pub has_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NeedsStatus {
    Met,
    /// The StatefulSet has all that it needs, and the backup job does not.
    MetButBackups,
    Missing,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Step {
    Mark(Mark),
    Hold(Mark),
    /// Ends any hold, and leaves this mark.
    Prompt(Option<Mark>),
}

impl ClusterState {
    pub fn waiting_mark(self) -> Mark {
        if self.has_run { Mark::Ran } else { Mark::New }
    }

    pub fn next(self, needs: NeedsStatus) -> Option<Step> {
        let Self {
            mark,
            is_held,
            has_run,
            has_failed,
        } = self;
        let prompt = Step::Prompt((needs == NeedsStatus::MetButBackups).then_some(Mark::Backups));
        let can_start = matches!(needs, NeedsStatus::Met | NeedsStatus::MetButBackups);
        // The operator must not go on ignoring a live database.
        if is_held {
            return (can_start || has_run).then_some(prompt);
        }
        match (mark, needs) {
            (_, NeedsStatus::Unknown)
            | (None, NeedsStatus::Met)
            | (Some(Mark::Backups), NeedsStatus::MetButBackups) => None,
            (None, NeedsStatus::MetButBackups) => has_failed.then_some(Step::Mark(Mark::Backups)),
            (None | Some(Mark::Backups), NeedsStatus::Missing) => {
                has_failed.then_some(Step::Mark(self.waiting_mark()))
            }
            // Do not hold it while it waits. If it has the operator's finalizer, a hold would block
            // its deletion.
            (Some(_), NeedsStatus::Missing) => None,
            // It may lack its databases, so it needs the sync that follows a hold.
            (Some(_), _) if has_failed || !has_run => Some(Step::Hold(self.waiting_mark())),
            (Some(_), _) => Some(prompt),
        }
    }
}

/// A step, with what is needed to patch one resourceVersion of a cluster.
#[derive(Debug, Hash)]
pub struct Update {
    pub step: Step,
    pub resource_version: String,
    pub source: CloneSource,
    pub is_held: bool,
    /// To be written with the end of a hold.
    pub finalizers: Option<Vec<String>>,
}

impl Update {
    pub fn patch(&self) -> Value {
        let label = match self.step {
            Step::Mark(mark) | Step::Hold(mark) => Some(mark.label()),
            Step::Prompt(mark) => mark.map(Mark::label),
        };
        let mut patch = json!({"metadata": {"resourceVersion": self.resource_version, "labels": {HELD_LABEL: label}}});
        match self.step {
            Step::Mark(_) => {}
            Step::Hold(_) => patch["spec"]["clone"] = self.source.hold_patch(),
            Step::Prompt(_) => {
                patch["metadata"]["annotations"][PROMPTED_ANNOTATION] = json!(Timestamp::now());
                if self.is_held {
                    patch["spec"]["clone"] = self.source.release_patch();
                    self.finalizers
                        .iter()
                        .for_each(|all| patch["metadata"]["finalizers"] = json!(all));
                }
            }
        }
        patch
    }
}

#[cfg(test)]
mod tests {
    use super::{Mark::*, NeedsStatus::*, *};

    const AT_WORK: ClusterState = ClusterState {
        mark: None,
        is_held: false,
        has_run: false,
        has_failed: false,
    };
    const FAILED: ClusterState = ClusterState {
        has_failed: true,
        ..AT_WORK
    };
    const HELD: ClusterState = ClusterState {
        mark: Some(New),
        is_held: true,
        ..FAILED
    };

    #[test]
    fn a_cluster_that_has_not_failed_is_never_written_to_first() {
        for needs in [Met, MetButBackups, Missing, Unknown] {
            assert_eq!(AT_WORK.next(needs), None);
            assert_eq!(
                ClusterState {
                    has_run: true,
                    ..AT_WORK
                }
                .next(needs),
                None
            );
        }
    }

    #[test]
    fn a_cluster_that_may_lack_its_databases_is_prompted_only_out_of_a_hold() {
        let ran = ClusterState {
            has_run: true,
            ..FAILED
        };
        for (state, needs, step) in [
            (FAILED, Missing, Some(Step::Mark(New))),
            (
                ClusterState {
                    mark: Some(New),
                    ..FAILED
                },
                Missing,
                None,
            ),
            (
                ClusterState {
                    mark: Some(New),
                    ..AT_WORK
                },
                Met,
                Some(Step::Hold(New)),
            ),
            (HELD, Missing, None),
            (HELD, Unknown, None),
            (HELD, Met, Some(Step::Prompt(None))),
            (HELD, MetButBackups, Some(Step::Prompt(Some(Backups)))),
            (FAILED, MetButBackups, Some(Step::Mark(Backups))),
            (
                ClusterState {
                    mark: Some(Backups),
                    ..ran
                },
                MetButBackups,
                None,
            ),
            (
                ClusterState {
                    mark: Some(Backups),
                    ..ran
                },
                Met,
                Some(Step::Hold(Ran)),
            ),
            (ran, Missing, Some(Step::Mark(Ran))),
            (
                ClusterState {
                    mark: Some(Ran),
                    ..ran
                },
                Missing,
                None,
            ),
            (
                ClusterState {
                    mark: Some(Ran),
                    ..ran
                },
                Met,
                Some(Step::Hold(Ran)),
            ),
            (
                ClusterState {
                    mark: Some(Ran),
                    has_run: true,
                    ..AT_WORK
                },
                Met,
                Some(Step::Prompt(None)),
            ),
            (
                ClusterState {
                    has_run: true,
                    ..HELD
                },
                Missing,
                Some(Step::Prompt(None)),
            ),
        ] {
            assert_eq!(state.next(needs), step, "{state:?} {needs:?}");
        }
    }
}
