//! Reloader's annotations on a workload, parsed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keyrail_api::gate::Kind;
use keyrail_volume::{ObjectName, duration};
use regex::bytes::{Regex, RegexBuilder};

const DOMAIN: &str = "reloader.stakater.com/";
const LONGEST_LIST: usize = 8 << 10;
/// Of a list's patterns, once compiled.
const LARGEST_PATTERN: usize = 64 << 10;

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
    /// An error names the annotation, and completes "since …".
    pub fn parse(settings: &Annotations) -> Result<Self, String> {
        let get = |prefix: &str, name: &str| {
            let key = format!("{prefix}{DOMAIN}{name}");
            (settings.get(&key).map_or("", String::as_str), key)
        };
        let selection = |word: &str| {
            let (listed, key) = get(&format!("{word}."), "reload");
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
                is_auto: is_true(get("", "auto").0) || is_true(get(&format!("{word}."), "auto").0),
                is_search: is_true(get("", "search").0),
                names: names.into_iter().collect(),
                patterns: compiled.transpose().map_err(|_| format!("{key} has an item that is no name, and no small regular expression: correct it"))?,
                excluded: items(get(&format!("{word}s.exclude."), "reload").0).collect(),
            })
        };
        let pause = match get("deployment.", "pause-period") {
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

    /// About how many bytes its patterns take, at worst.
    pub fn weight(&self) -> usize {
        self.kinds
            .iter()
            .filter(|it| it.1.patterns.is_some())
            .count()
            * LARGEST_PATTERN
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
