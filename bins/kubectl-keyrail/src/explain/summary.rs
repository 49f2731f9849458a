//! Folds the explanations of many objects into their causes, and words them for people.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
    fmt::Write,
};

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use super::{Explanation, Path};
use crate::{
    output::{self, Finding, Report, State, counted},
    selection::Selection,
    target::Type,
};

const MOST_NAMED: usize = 3;
/// In characters. A condition's message may be far longer.
const LONGEST_CAUSE: usize = 1000;

pub struct Answer {
    survey: Survey,
    is_single: bool,
    is_search: bool,
}

#[derive(Serialize)]
struct Survey {
    subject: String,
    causes: Vec<Cause>,
    items: Vec<Explanation>,
}

/// One cause, with all the objects that have it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Cause {
    /// The words and the command are those of the first object.
    cause: String,
    state: State,
    step: String,
    fix: Option<String>,
    objects: Vec<String>,
    since: Option<Timestamp>,
    reported_at: Option<Timestamp>,
    #[serde(skip)]
    parts: Vec<String>,
}

impl Answer {
    pub fn new(found: &Selection, items: Vec<Explanation>) -> Self {
        Self {
            survey: Survey {
                subject: found.subject.clone(),
                causes: fold(&items),
                items,
            },
            is_single: found.is_single,
            is_search: found.is_search,
        }
    }

    fn all_is_well(&self) -> String {
        let Survey { subject, items, .. } = &self.survey;
        let pods = items.iter().filter(|it| it.kind == Type::Pod).count();
        let paths = || items.iter().flat_map(|item| &item.paths);
        let volumes = paths()
            .filter(|path| path.of.starts_with("volume "))
            .count();
        let (has, have) = (counted(volumes, "Keyrail volume"), counted(pods, "Pod"));
        if self.is_search {
            return format!("Nothing is stuck in {subject}: {have} with {has}");
        }
        let first = items.first().filter(|it| it.kind != Type::Pod);
        let remark = first.and_then(|it| it.paths.first()?.steps.first());
        let remark = match (remark, pods) {
            (Some(step), 0) => step.detail.clone(),
            (Some(step), _) => format!("{}, and {have} with {has}", step.detail),
            (None, _) if self.is_single => has,
            (None, _) => format!("{have} with {has}"),
        };
        let verb = if subject.contains(", ") { "are" } else { "is" };
        format!("{subject} {verb} in order: {remark}")
    }
}

/// One Pod or namespace by name is an [`Explanation`], and anything else a [`Survey`].
impl Serialize for Answer {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.survey.items.as_slice() {
            [one] if self.is_single => one.serialize(serializer),
            _ => self.survey.serialize(serializer),
        }
    }
}

impl Report for Answer {
    fn text(&self) -> String {
        let mut causes: Vec<_> = self.survey.causes.iter().map(Cause::text).collect();
        if causes.is_empty() {
            causes.push(output::plain(&self.all_is_well()) + "\n");
        }
        let paths = self.survey.items.iter().flat_map(|it| &it.paths);
        let hints = paths
            .flat_map(|it| &it.steps)
            .filter(|it| it.state == State::Hint);
        let hints =
            BTreeSet::from_iter(hints.map(|it| format!("hint: {}\n", output::plain(&it.detail))));
        causes.join("\n") + &String::from_iter(hints)
    }

    fn wide(&self) -> String {
        let mut text = self.text();
        for item in &self.survey.items {
            for path in &item.paths {
                let standing = path
                    .stands_at
                    .as_ref()
                    .map_or("is in order".to_owned(), |step| {
                        format!("stands at {step}{}", waited(path.since))
                    });
                let title = output::plain(&format!("{}: {} {standing}", item.subject, path.of));
                let _ = write!(text, "\n{title}\n{}", output::findings("STEP", &path.steps));
            }
        }
        text
    }

    fn is_well(&self) -> bool {
        self.survey.items.iter().all(|item| item.cause.is_none())
    }
}

impl Cause {
    fn text(&self) -> String {
        let (prefix, style) = match self.state {
            State::Stuck => ("", AnsiColor::Red.on_default().bold()),
            State::Warning => ("warning: ", AnsiColor::Yellow.on_default()),
            _ => ("", Style::new().bold()),
        };
        let cause = output::cut(&self.cause, LONGEST_CAUSE);
        let mut about = vec![some_of(&self.objects)];
        about.extend((!self.parts.is_empty()).then(|| some_of(&self.parts)));
        let source = self
            .reported_at
            .map(|time| format!(", says an Event of {}", output::relative(time)));
        let about = about.join(": ") + &waited(self.since) + &source.unwrap_or_default();
        let fix = self
            .fix
            .as_ref()
            .map(|fix| format!("  $ {}\n", output::plain(fix)));
        format!(
            "{style}{prefix}{cause}{style:#}\n  {}\n{}",
            output::plain(&about),
            fix.unwrap_or_default()
        )
    }
}

fn some_of(all: &[String]) -> String {
    match all.split_at_checked(MOST_NAMED) {
        Some((named, more)) if !more.is_empty() => {
            format!("{} and {} more", named.join(", "), more.len())
        }
        _ => all.join(", "),
    }
}

fn waited(since: Option<Timestamp>) -> String {
    let time = since.map(|since| since.duration_until(Timestamp::now()).unsigned_abs());
    time.map(|time| format!(", for {}", output::roughly(time)))
        .unwrap_or_default()
}

/// What is worth a reader's time: each fault, or else what the object waits for, and its warnings.
fn notable(item: &Explanation) -> Vec<(&Path, &Finding)> {
    let steps = || {
        item.paths
            .iter()
            .flat_map(|path| path.steps.iter().map(move |step| (path, step)))
    };
    let mut notable: Vec<_> = steps()
        .filter(|(_, step)| step.state == State::Stuck)
        .collect();
    if notable.is_empty() {
        notable.extend(
            item.paths
                .iter()
                .filter_map(|path| Some((path, path.standing()?))),
        );
    }
    notable.extend(steps().filter(|(_, step)| step.state == State::Warning));
    notable
}

/// Faults come first, and of those the one that most objects have.
fn fold(items: &[Explanation]) -> Vec<Cause> {
    let (mut causes, mut positions) = (Vec::new(), HashMap::new());
    for item in items {
        for (path, step) in notable(item) {
            let key = (rank(step.state), gist(&step.detail, &item.own_words));
            let position = *positions.entry(key).or_insert_with(|| {
                let is_standing = path.standing().is_some_and(|it| std::ptr::eq(it, step));
                causes.push(Cause {
                    cause: step.detail.clone(),
                    state: step.state,
                    step: step.subject.clone(),
                    fix: step.fix.clone(),
                    objects: Vec::new(),
                    since: None,
                    reported_at: path.reported_at.filter(|_| is_standing),
                    parts: Vec::new(),
                });
                causes.len() - 1
            });
            let cause = &mut causes[position];
            if cause.objects.last() != Some(&item.subject) {
                cause.objects.push(item.subject.clone());
            }
            if path.of.starts_with("volume ")
                && step.subject != "gate"
                && !cause.parts.contains(&path.of)
            {
                cause.parts.push(path.of.clone());
            }
            let since = path.since.filter(|_| step.state != State::Warning);
            cause.since = cause.since.into_iter().chain(since).min();
        }
    }
    causes.sort_by_key(|cause| (rank(cause.state), Reverse(cause.objects.len())));
    causes
}

fn rank(state: State) -> u8 {
    match state {
        State::Stuck => 0,
        State::Waiting => 1,
        _ => 2,
    }
}

/// A message without what differs between objects that have the same cause: times, and names that
/// are made from the object's own, such as its claim's.
fn gist(message: &str, own_words: &[String]) -> String {
    let words: Vec<_> = message.split(' ').collect();
    let general = |(position, word): (usize, &&str)| {
        if word
            .trim_end_matches([':', ',', '.'])
            .parse::<Timestamp>()
            .is_ok()
        {
            return String::new();
        }
        // A Secret or class may have the Pod's name by chance, and is then the cause itself.
        let before = position.checked_sub(1).map(|it| words[it]);
        match before {
            Some("claim" | "Pod" | "PodListeners" | "name") | None => own_words
                .iter()
                .fold((*word).to_owned(), |word, own| mask(&word, own)),
            _ => (*word).to_owned(),
        }
    };
    words
        .iter()
        .enumerate()
        .map(general)
        .collect::<Vec<_>>()
        .join(" ")
}

/// Replaces `name` where it is not just some letters of a longer one.
fn mask(word: &str, name: &str) -> String {
    let is_whole = |&(start, _): &(usize, _)| {
        !word[..start].ends_with(char::is_alphanumeric)
            && !word[start + name.len()..].starts_with(char::is_alphanumeric)
    };
    match word.match_indices(name).find(is_whole) {
        Some((start, _)) => format!("{}*{}", &word[..start], &word[start + name.len()..]),
        None => word.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::object;

    fn pod(name: &str, state: State, detail: &str) -> Explanation {
        let metadata =
            object(json!({"namespace": "shop", "name": name, "uid": format!("uid-of-{name}")}));
        let step = Finding {
            fix: Some("mend".to_owned()).filter(|_| state == State::Stuck),
            ..Finding::new("class", state, detail)
        };
        let hidden = Finding::new("bus", State::Unknown, "forbidden");
        let path = Path::new("volume tls".to_owned(), None, vec![hidden, step]);
        Explanation::new(Type::Pod, &metadata, vec![path])
    }

    fn text(subject: &str, is_single: bool, items: Vec<Explanation>) -> String {
        let found = Selection {
            subject: subject.to_owned(),
            is_single,
            ..Selection::default()
        };
        anstream::adapter::strip_str(&Answer::new(&found, items).text()).to_string()
    }

    #[test]
    fn a_healthy_pod_or_workload_takes_one_line() {
        let well = |name| pod(name, State::Ok, "fine");
        assert_eq!(
            text("Pod shop/a", true, vec![well("a")]),
            "Pod shop/a is in order: 1 Keyrail volume\n"
        );
        assert_eq!(
            text("Job shop/j", false, vec![well("a"), well("b")]),
            "Job shop/j is in order: 2 Pods with 2 Keyrail volumes\n"
        );
    }

    #[test]
    fn the_commonest_fault_is_the_first_line() {
        let mut items = vec![
            pod("w", State::Warning, "odd"),
            pod("x", State::Stuck, "rare"),
            pod("y", State::Ok, ""),
        ];
        items
            .extend(["a", "b", "c", "d", "e"].map(|name| pod(name, State::Stuck, "no\u{1b}class")));
        assert_eq!(
            text("", false, items),
            "no class\n  Pod shop/a, Pod shop/b, Pod shop/c and 2 more: volume tls\n  $ mend\n\n\
             rare\n  Pod shop/x: volume tls\n  $ mend\n\n\
             warning: odd\n  Pod shop/w: volume tls\n"
        );
    }

    #[test]
    fn causes_are_alike_if_only_the_pods_own_names_and_times_differ() {
        for (one, other, causes) in [
            (
                "no PodListeners pod-uid-of-a",
                "no PodListeners pod-uid-of-b",
                1,
            ),
            ("the claim a-tls is gone", "the claim b-tls is gone", 1),
            (
                "expired at 2030-01-01T00:00:00Z: why",
                "expired at 2030-01-01T00:00:07Z: why",
                1,
            ),
            ("Secret a does not exist", "Secret b does not exist", 2),
            ("no csi-node runs on node1", "no csi-node runs on node2", 2),
        ] {
            let items = [pod("a", State::Stuck, one), pod("b", State::Stuck, other)];
            assert_eq!(fold(&items).len(), causes, "{one}");
        }
    }
}
