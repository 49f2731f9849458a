//! `krb5.conf`.

use std::{fmt, str::FromStr};

use crate::{Realm, Server};

/// A `krb5.conf`, as its sections in order.
///
/// Java keeps only one of two settings with the same name, so extra text is parsed and merged, not
/// appended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config(Vec<(String, Vec<Setting>)>);

#[derive(Clone, Debug, PartialEq, Eq)]
struct Setting {
    name: String,
    value: Value,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Value {
    Text(String),
    Block(Vec<Setting>),
}

/// Why a text is not a `krb5.conf`. It prints as the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadConfig {
    /// A setting comes before the first section.
    #[error("start with a section, such as `[libdefaults]`")]
    NoSection,
    /// This line is neither a setting nor a section.
    #[error("the line {0:?} must be `name = value`, `name = {{` or a section")]
    Line(String),
    /// The block of this name has no closing `}`.
    #[error("the block of {0} must end with `}}` on a line of its own")]
    Unclosed(String),
    /// Blocks are nested too deeply.
    #[error("blocks may be nested at most {DEEPEST} deep")]
    TooDeep,
}

const DEEPEST: usize = 8;

fn text(name: &str, value: impl ToString) -> Setting {
    Setting {
        name: name.to_owned(),
        value: Value::Text(value.to_string()),
    }
}

impl Config {
    /// A client's configuration for one realm, to which the hosts in `domains` belong.
    pub fn new(realm: &Realm, kdcs: &[Server], kadmin: Option<&Server>, domains: &[&str]) -> Self {
        let defaults = vec![
            text("default_realm", realm),
            // A principal is named after the address that clients connect to, so DNS must not
            // rewrite that.
            text("rdns", false),
            text("dns_canonicalize_hostname", false),
            text("udp_preference_limit", 1),
        ];
        let servers = kdcs
            .iter()
            .map(|kdc| text("kdc", kdc))
            .chain(kadmin.map(|it| text("admin_server", it)));
        let realms = vec![Setting {
            name: realm.to_string(),
            value: Value::Block(servers.collect()),
        }];
        let hosts = domains
            .iter()
            .flat_map(|domain| [text(domain, realm), text(&format!(".{domain}"), realm)]);
        let sections = [
            ("libdefaults", defaults),
            ("realms", realms),
            ("domain_realm", hosts.collect()),
        ];
        Self(
            sections
                .map(|(name, settings)| (name.to_owned(), settings))
                .into(),
        )
    }

    /// Adds the settings of `extra`, which replace ours of the same name.
    pub fn with(mut self, extra: &Self) -> Self {
        for (name, settings) in &extra.0 {
            merge(self.section(name), settings);
        }
        self
    }

    fn section(&mut self, name: &str) -> &mut Vec<Setting> {
        let position = self
            .0
            .iter()
            .position(|(known, _)| known == name)
            .unwrap_or_else(|| {
                self.0.push((name.to_owned(), Vec::new()));
                self.0.len() - 1
            });
        &mut self.0[position].1
    }
}

fn merge(own: &mut Vec<Setting>, extra: &[Setting]) {
    let is_block = |setting: &Setting| matches!(setting.value, Value::Block(_));
    own.retain(|old| {
        !extra
            .iter()
            .any(|new| new.name == old.name && !(is_block(old) && is_block(new)))
    });
    for new in extra {
        match (
            own.iter_mut()
                .find(|old| old.name == new.name)
                .map(|old| &mut old.value),
            &new.value,
        ) {
            (Some(Value::Block(old)), Value::Block(new)) => merge(old, new),
            _ => own.push(new.clone()),
        }
    }
}

impl FromStr for Config {
    type Err = BadConfig;

    fn from_str(text: &str) -> Result<Self, BadConfig> {
        let mut lines = text
            .lines()
            .map(crate::trim)
            .filter(|line| !line.is_empty() && !line.starts_with(['#', ';']));
        let (mut config, mut section) = (Self::default(), None);
        while let Some(line) = lines.next() {
            match line
                .strip_prefix('[')
                .and_then(|rest| rest.strip_suffix(']'))
            {
                Some(name) => section = Some(name.trim()),
                None => config
                    .section(section.ok_or(BadConfig::NoSection)?)
                    .push(setting(line, &mut lines, 0)?),
            }
        }
        Ok(config)
    }
}

fn setting<'a>(
    line: &str,
    rest: &mut impl Iterator<Item = &'a str>,
    depth: usize,
) -> Result<Setting, BadConfig> {
    let halves = line
        .split_once('=')
        .map(|(name, value)| (name.trim(), value.trim()));
    let is_whole = |(name, value): &(&str, &str)| {
        !name.is_empty()
            && !name.contains(char::is_whitespace)
            && (*value == "{" || value.starts_with(|c| c != '{'))
    };
    let (name, value) = halves
        .filter(is_whole)
        .ok_or_else(|| BadConfig::Line(line.to_owned()))?;
    if value != "{" {
        return Ok(text(name, value));
    }
    let mut block = Vec::new();
    loop {
        match rest
            .next()
            .filter(|line| !line.starts_with('['))
            .ok_or_else(|| BadConfig::Unclosed(name.to_owned()))?
        {
            "}" => {
                return Ok(Setting {
                    name: name.to_owned(),
                    value: Value::Block(block),
                });
            }
            _ if depth >= DEEPEST => return Err(BadConfig::TooDeep),
            line => block.push(setting(line, rest, depth + 1)?),
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(name, settings)| {
            writeln!(f, "[{name}]")?;
            write_settings(f, settings, "")?;
            writeln!(f)
        })
    }
}

fn write_settings(f: &mut fmt::Formatter<'_>, settings: &[Setting], indent: &str) -> fmt::Result {
    settings
        .iter()
        .try_for_each(|Setting { name, value }| match value {
            Value::Text(text) => writeln!(f, "{indent}{name} = {text}"),
            Value::Block(block) => {
                writeln!(f, "{indent}{name} = {{")?;
                write_settings(f, block, &format!("{indent}  "))?;
                writeln!(f, "{indent}}}")
            }
        })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn extra_settings_join_their_section_and_replace_ours() {
        let [one, two] = ["one", "two:750"].map(|kdc| kdc.parse::<Server>().unwrap());
        let own = Config::new(
            &"R".parse().unwrap(),
            &[one.clone(), two],
            Some(&one),
            &["cluster.local"],
        );
        let extra = "# ours\r\n[realms]\n R = {\n auth_to_local = A\n auth_to_local=B\n }\n[libdefaults]\nrdns=true\n[capaths]\nA = {\nR = .\n}";
        let expected = "\
            [libdefaults]\ndefault_realm = R\ndns_canonicalize_hostname = false\nudp_preference_limit = 1\nrdns = true\n\n\
            [realms]\nR = {\n  kdc = one\n  kdc = two:750\n  admin_server = one\n  auth_to_local = A\n  auth_to_local = B\n}\n\n\
            [domain_realm]\ncluster.local = R\n.cluster.local = R\n\n\
            [capaths]\nA = {\n  R = .\n}\n\n";
        assert_eq!(own.with(&extra.parse().unwrap()).to_string(), expected);
    }

    #[test]
    fn text_that_would_break_every_client_is_refused() {
        for (text, fault) in [
            ("forwardable = true", BadConfig::NoSection),
            (
                "[a]\nforwardable: true",
                BadConfig::Line("forwardable: true".to_owned()),
            ),
            (
                "[a]\nb = { c = d }",
                BadConfig::Line("b = { c = d }".to_owned()),
            ),
            ("[a]\n}", BadConfig::Line("}".to_owned())),
            ("[a]\nb = {\n[c]", BadConfig::Unclosed("b".to_owned())),
            (
                &format!("[a]\n{}", "b = {\n".repeat(100)),
                BadConfig::TooDeep,
            ),
        ] {
            assert_eq!(text.parse::<Config>(), Err(fault), "{text:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_read_is_written_so_that_it_reads_the_same(text in r"\[a\]\n((\[[ab]\]|[ab]=[cd{]|\}|#)\n){0,6}") {
            if let Ok(config) = text.parse::<Config>() {
                prop_assert_eq!(config.to_string().parse(), Ok(config));
            }
        }
    }
}
