//! Decides which needs are not met, and words the result for users.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use keyrail_api::gate::{Kind, Need, Purpose};
use keyrail_volume::ObjectName;

/// An object that a need refers to. Its names are validated, so they are safe in a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Dependency {
    pub kind: Kind,
    pub namespace: ObjectName,
    pub name: ObjectName,
    /// What a SecretClass must be good for.
    pub purpose: Purpose,
}

impl Dependency {
    pub fn new(kind: Kind, namespace: &str, name: &str) -> Option<Self> {
        Some(Self {
            kind,
            namespace: namespace.parse().ok()?,
            name: name.parse().ok()?,
            purpose: Purpose::Any,
        })
    }

    /// What `need` refers to in `namespace`.
    pub fn of(need: &Need, namespace: &str) -> Option<Self> {
        Some(Self {
            purpose: match need.kind {
                Kind::SecretClass => need.purpose,
                _ => Purpose::Any,
            },
            ..Self::new(need.kind, namespace, &need.name)?
        })
    }
}

/// The keys of a Secret or ConfigMap, or the Secrets that a SecretProviderClass syncs.
pub type Names = BTreeSet<String>;
/// The result of looking up a [`Dependency`].
pub type Lookup = Result<Arc<Names>, Unmet>;

/// Why a need is not met. Ordered from most to least certain.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unmet {
    BadName,
    Absent,
    /// A Secret is absent, and a SecretSync is to write it. This is why that has not.
    Unsynced(String),
    /// The object exists, but lacks a required key.
    Keys,
    /// A SecretClass cannot serve the namespace, for the reason that the issuer gave.
    CannotServe(String),
    Unreadable(String),
    /// The answer is on its way. There is nothing to report yet, and nothing to release.
    Pending,
}

impl Unmet {
    pub fn is_certain(&self) -> bool {
        !matches!(self, Self::Unreadable(_) | Self::Pending)
    }
}

/// One dependency that is missing or unusable, with all the needs that it fails.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    pub kind: Kind,
    pub namespace: String,
    pub name: String,
    pub unmet: Unmet,
    pub needs: Vec<Need>,
}

/// The findings for one object; empty if all its needs are met. They are sorted, so that the
/// message does not depend on the order of the needs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Verdict(pub Vec<Finding>);

/// Judges the needs of an object in `namespace`. Secrets that one of `providers` syncs are not
/// waited for.
pub fn judge<'a>(
    namespace: &str,
    needs: impl IntoIterator<Item = &'a Need>,
    providers: &[String],
    look_up: impl Fn(&Dependency) -> Lookup,
) -> Verdict {
    let find = |dependency: Option<Dependency>| look_up(&dependency.ok_or(Unmet::BadName)?);
    let synced: Vec<_> = providers
        .iter()
        .flat_map(|name| find(Dependency::new(Kind::SecretProviderClass, namespace, name)))
        .collect();
    let mut grouped: BTreeMap<_, Vec<Need>> = BTreeMap::new();
    for need in needs {
        if need.kind == Kind::Secret && synced.iter().any(|names| names.contains(&need.name)) {
            continue;
        }
        let unmet_in = |namespace: &str| match find(Dependency::of(need, namespace)) {
            Ok(keys) => need
                .missing_key(|it| keys.contains(it))
                .map(|_| Unmet::Keys),
            Err(unmet) => Some(unmet),
        };
        let unmet = unmet_in(namespace).and_then(|here| match &need.or_in {
            Some(other) => Some(here.max(unmet_in(other)?)),
            None => Some(here),
        });
        if let Some(unmet) = unmet {
            grouped
                .entry((need.kind, need.name.clone(), unmet))
                .or_default()
                .push(need.clone());
        }
    }
    let finding = |((kind, name, unmet), needs)| Finding {
        kind,
        namespace: namespace.to_owned(),
        name,
        unmet,
        needs,
    };
    Verdict(grouped.into_iter().map(finding).collect())
}

impl Verdict {
    pub fn is_met(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_pending(&self) -> bool {
        self.0.iter().any(|finding| finding.unmet == Unmet::Pending)
    }

    /// Whether something is known to be missing, and not merely unknown.
    pub fn is_certain(&self) -> bool {
        self.0.iter().any(|finding| finding.unmet.is_certain())
    }

    /// Whether everything could be checked.
    pub fn is_complete(&self) -> bool {
        self.0.iter().all(|finding| finding.unmet.is_certain())
    }

    /// The reason of an Event or a condition.
    pub fn reason(&self) -> &'static str {
        if self.is_certain() {
            "NeedsMissing"
        } else {
            "NeedsUnknown"
        }
    }

    pub fn needs(&self) -> impl Iterator<Item = &Need> {
        self.0.iter().flat_map(|finding| &finding.needs)
    }

    pub fn lines(&self) -> Vec<String> {
        self.0.iter().map(Finding::to_string).collect()
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&join_at_most(self.0.iter(), 50, "; "))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            kind,
            namespace,
            name,
            unmet,
            needs,
        } = self;
        match (kind, unmet) {
            (_, Unmet::BadName) => write!(f, "{kind} {:?}", &name[..name.floor_char_boundary(80)]),
            (Kind::SecretClass, _) => write!(f, "{kind} {name}"),
            _ => write!(f, "{kind} {namespace}/{name}"),
        }?;
        if let Some(other) = needs
            .iter()
            .filter_map(|need| need.or_in.as_ref())
            .min()
            .filter(|it| *it != namespace)
        {
            write!(f, " or {other}/{name}")?;
        }
        let keys: BTreeSet<_> = needs.iter().filter_map(|need| need.key.as_ref()).collect();
        let named = format!(
            "key{} {}",
            if keys.len() > 1 { "s" } else { "" },
            join_at_most(keys.iter(), 20, ", ")
        );
        match unmet {
            Unmet::BadName => write!(
                f,
                " can never exist: write a lower-case name, with no namespace or spaces"
            ),
            Unmet::Absent if keys.is_empty() => write!(f, " does not exist"),
            Unmet::Absent => write!(f, " does not exist, and must have the {named}"),
            Unmet::Unsynced(cause) => write!(f, " waits for SecretSync {name}: {cause}"),
            Unmet::Keys => write!(f, " lacks the {named}"),
            Unmet::CannotServe(cause) => write!(f, " cannot serve namespace {namespace}: {cause}"),
            Unmet::Unreadable(cause) => write!(f, " could not be checked: {cause}"),
            Unmet::Pending => write!(f, " could not be checked in time"),
        }?;
        let by: BTreeSet<_> = needs.iter().map(|need| &need.needed_by).collect();
        write!(f, " (needed by {})", join_at_most(by.iter(), 4, ", "))
    }
}

pub fn join_at_most(
    items: impl ExactSizeIterator<Item: ToString>,
    max: usize,
    separator: &str,
) -> String {
    let more = items
        .len()
        .checked_sub(max)
        .filter(|more| *more > 0)
        .map(|more| format!("and {more} more"));
    items
        .take(max)
        .map(|item| item.to_string())
        .chain(more)
        .collect::<Vec<_>>()
        .join(separator)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn need(kind: Kind, name: &str, key: Option<&str>) -> Need {
        Need {
            key: key.map(str::to_owned),
            ..Need::new(kind, name, "me")
        }
    }

    fn world(dependency: &Dependency) -> Lookup {
        match (dependency.namespace.as_str(), dependency.name.as_str()) {
            ("ns", "full") | ("far", "shared") => Ok(Arc::new(["a".to_owned()].into())),
            ("ns", "vault") => Ok(Arc::new(["synced".to_owned()].into())),
            ("ns", "dark") | ("far", "dim") => Err(Unmet::Unreadable("forbidden".into())),
            ("ns", "tls") => Err(Unmet::CannotServe("no CA".into())),
            _ => Err(Unmet::Absent),
        }
    }

    #[test]
    fn each_lack_is_said_with_its_place_and_who_needs_it() {
        use Kind::{ConfigMap, Secret, SecretClass};
        let or_far = |name| Need {
            or_in: Some("far".into()),
            ..need(ConfigMap, name, None)
        };
        for (needs, said) in [
            (
                vec![
                    need(Secret, "full", Some("a")),
                    need(Secret, "synced", Some("x")),
                    or_far("shared"),
                ],
                "",
            ),
            (
                vec![need(Secret, "x", None)],
                "Secret ns/x does not exist (needed by me)",
            ),
            (
                vec![need(ConfigMap, "synced", None)],
                "ConfigMap ns/synced does not exist (needed by me)",
            ),
            (
                vec![need(Secret, "x", Some("k"))],
                "Secret ns/x does not exist, and must have the key k (needed by me)",
            ),
            (
                ["c", "a", "b", "c"]
                    .map(|key| need(Secret, "full", Some(key)))
                    .into(),
                "Secret ns/full lacks the keys b, c (needed by me)",
            ),
            (
                vec![need(Secret, "dark", None)],
                "Secret ns/dark could not be checked: forbidden (needed by me)",
            ),
            (
                vec![need(SecretClass, "tls", None)],
                "SecretClass tls cannot serve namespace ns: no CA (needed by me)",
            ),
            (
                vec![or_far("x")],
                "ConfigMap ns/x or far/x does not exist (needed by me)",
            ),
            (
                vec![or_far("dim")],
                "ConfigMap ns/dim or far/dim could not be checked: forbidden (needed by me)",
            ),
            (
                vec![need(Secret, "far/shared", None)],
                "Secret \"far/shared\" can never exist: write a lower-case name, with no namespace or spaces (needed by me)",
            ),
        ] {
            assert_eq!(
                judge("ns", &needs, &["vault".to_owned()], world).to_string(),
                said
            );
        }
    }

    #[test]
    fn a_long_list_says_how_much_it_leaves_out() {
        let needs: Vec<_> = (0..53)
            .map(|n| need(Kind::Secret, &format!("s{n}"), None))
            .collect();
        assert!(
            judge("ns", &needs, &[], world)
                .to_string()
                .ends_with("; and 3 more")
        );
    }

    fn needs() -> impl Strategy<Value = Vec<Need>> {
        let one = ("full|dark|x|\\PC{0,90}", proptest::option::of("[ab]"));
        proptest::collection::vec(
            one.prop_map(|(name, key)| need(Kind::Secret, &name, key.as_deref())),
            1..6,
        )
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn order_and_repeats_do_not_change_what_is_said(needs in needs()) {
            let again = needs.iter().rev().chain(&needs);
            prop_assert_eq!(judge("ns", &needs, &[], world).to_string(), judge("ns", again, &[], world).to_string());
        }

        #[test]
        fn what_cannot_be_read_is_neither_present_nor_missing(needs in needs()) {
            let verdict = judge("ns", &needs, &[], |_| Err(Unmet::Unreadable("down".into())));
            prop_assert_eq!(verdict.needs().count(), needs.len());
            prop_assert!(verdict.0.iter().all(|finding| matches!(finding.unmet, Unmet::Unreadable(_) | Unmet::BadName)));
        }

        #[test]
        fn no_name_leads_to_another_namespace(needs in needs()) {
            judge("ns", &needs, &[], |dependency| {
                assert!(dependency.namespace.as_str() == "ns" && !dependency.name.as_str().contains(['/', '?', '%']));
                Err(Unmet::Absent)
            });
        }
    }
}
