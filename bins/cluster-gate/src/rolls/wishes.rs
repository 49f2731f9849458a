//! Reloader's annotations on a workload, parsed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keyrail_api::gate::Kind;
use keyrail_fair::weight;
use keyrail_volume::{ObjectName, duration};
use regex::bytes::{Regex, RegexBuilder};

const DOMAIN: &str = "reloader.stakater.com/";
const LONGEST_LIST: usize = 8 << 10;
/// Of a list's patterns, once compiled.
const LARGEST_PATTERN: usize = 16 << 10;

pub type Annotations = BTreeMap<String, String>;

pub struct Wishes {
    pub kinds: [(Kind, Selection); 2],
    /// How long to gather changes.
    pub pause: Duration,
}

/// Which objects of one kind count.
#[derive(Default)]
pub struct Selection {
    /// All that the Pod names.
    pub is_auto: bool,
    /// Those of them that are marked as a match.
    pub is_search: bool,
    /// These count, whether or not the Pod names them.
    pub names: BTreeSet<String>,
    pub patterns: Option<Regex>,
    pub excluded: BTreeSet<String>,
}

/// As Go reads it.
pub fn is_true(text: &str) -> bool {
    ["true", "t", "1"]
        .iter()
        .any(|it| text.trim().eq_ignore_ascii_case(it))
}

/// Those that are settings. Reloader also keeps notes of its own there.
pub fn settings(annotations: Option<&Annotations>) -> Annotations {
    let is_setting = |key: &str| {
        let name = key.split_once(DOMAIN).map(|it| it.1);
        matches!(name, Some("auto" | "search" | "reload" | "pause-period"))
    };
    let all = annotations
        .into_iter()
        .flatten()
        .filter(|(key, _)| is_setting(key));
    all.map(|(key, value)| (key.clone(), value.clone()))
        .collect()
}

impl Wishes {
    /// For each kind, those of the template count if the workload has none.
    /// An error names the annotation, and completes "since …".
    pub fn parse(own: &Annotations, of_pods: &Annotations) -> Result<Self, String> {
        fn get<'a>(places: &[&'a Annotations], prefix: &str, name: &str) -> (&'a str, String) {
            let key = format!("{prefix}{DOMAIN}{name}");
            (
                places
                    .iter()
                    .find_map(|it| it.get(&key))
                    .map_or("", String::as_str),
                key,
            )
        }
        let selection = |word: &str| {
            let prefix = format!("{word}.");
            let keys = [
                (&*prefix, "reload"),
                (&prefix, "auto"),
                ("", "auto"),
                ("", "search"),
            ];
            let has_own = keys
                .iter()
                .any(|(prefix, name)| !get(&[own], prefix, name).0.is_empty());
            let place = [if has_own { own } else { of_pods }];
            let [(listed, key), typed, auto, search] =
                keys.map(|(prefix, name)| get(&place, prefix, name));
            if listed.len() > LONGEST_LIST {
                return Err(format!(
                    "{key} is over {} KiB: use a pattern",
                    LONGEST_LIST >> 10
                ));
            }
            let (names, patterns): (Vec<_>, Vec<_>) =
                items(listed).partition(|it| it.parse::<ObjectName>().is_ok());
            let compiled = (!patterns.is_empty()).then(|| compile(&patterns));
            Ok(Selection {
                is_auto: is_true(auto.0) || is_true(typed.0),
                is_search: is_true(search.0),
                names: names.into_iter().collect(),
                patterns: compiled.transpose().map_err(|_| format!("{key} has an item that is no name, and no small regular expression: correct it"))?,
                excluded: items(get(&[own, of_pods], &format!("{word}s.exclude."), "reload").0).collect(),
            })
        };
        let pause = match get(&[own, of_pods], "deployment.", "pause-period") {
            ("", _) => Duration::ZERO,
            (text, key) => {
                duration::parse(text).map_err(|fix| format!("{key} cannot be read: {fix}"))?
            }
        };
        Ok(Self {
            kinds: [
                (Kind::Secret, selection("secret")?),
                (Kind::ConfigMap, selection("configmap")?),
            ],
            pause: pause.min(duration::DAY),
        })
    }

    /// Whether no object can count, as with `auto: "false"`.
    pub fn is_off(&self) -> bool {
        let mut all = self.kinds.iter().map(|it| &it.1);
        all.all(|it| !it.is_auto && !it.is_search && it.names.is_empty() && it.patterns.is_none())
    }

    /// About how many bytes it takes, at worst.
    pub fn weight(&self) -> usize {
        let one = |(_, it): &(Kind, Selection)| {
            weight::of_strings(it.names.iter().chain(&it.excluded))
                + it.patterns.as_ref().map_or(0, |_| 4 * LARGEST_PATTERN)
        };
        self.kinds.iter().map(one).sum()
    }
}

fn items(list: &str) -> impl Iterator<Item = String> {
    list.split([',', '\n'])
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .map(str::to_owned)
}

fn compile(patterns: &[String]) -> Result<Regex, regex::Error> {
    // Without Unicode, which no name has, `\w` stays small.
    let whole = format!("^(?:{})$", patterns.join("|"));
    RegexBuilder::new(&whole)
        .unicode(false)
        .size_limit(LARGEST_PATTERN)
        .dfa_size_limit(LARGEST_PATTERN)
        .build()
}
