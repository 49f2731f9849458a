//! Tables and colour for people, and JSON or YAML for scripts.

use std::{borrow::Cow, fmt::Display, io::Write, time::Duration};

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use keyrail_volume::duration::Spelled;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Wide,
    Json,
    Yaml,
}

pub trait Report: Serialize {
    fn text(&self) -> String;
    fn is_well(&self) -> bool;

    /// With all that `text` leaves out.
    fn wide(&self) -> String {
        self.text()
    }
}

impl Format {
    /// Returns whether all is well.
    pub fn print(self, report: &impl Report) -> anyhow::Result<bool> {
        self.write(report).map(|_| report.is_well())
    }

    /// Returns whether anyone still reads. Colour is dropped for a pipe, and with `NO_COLOR`.
    pub fn write(self, report: &impl Report) -> anyhow::Result<bool> {
        let text = match self {
            Self::Table => report.text(),
            Self::Wide => report.wide(),
            Self::Json => escaped(&serde_json::to_string_pretty(report)?) + "\n",
            // The marker parts the documents of a command that prints several.
            Self::Yaml => format!("---\n{}", serde_saphyr::to_string(report)?),
        };
        match anstream::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
            written => Ok(written.map(|()| true)?),
        }
    }
}

/// Control characters, and those that reorder or hide text.
fn steers_terminal(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}')
}

/// For text that others wrote into objects, which must not steer the terminal.
pub fn plain(text: &str) -> String {
    text.replace(steers_terminal, " ")
}

/// Like [`plain`], and cut after `most` characters.
pub fn cut(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => plain(&text[..end]) + "...",
        None => plain(text),
    }
}

/// serde_json escapes only the control characters of ASCII.
fn escaped(json: &str) -> String {
    let mut text = String::with_capacity(json.len());
    for character in json.chars() {
        if character != '\n' && steers_terminal(character) {
            text += &format!("\\u{:04x}", u32::from(character));
        } else {
            text.push(character);
        }
    }
    text
}

/// One word of a suggested command, whatever it holds. Kubernetes does not check every name in a
/// Pod, and an administrator may paste the command.
pub fn quoted(word: &str) -> String {
    shlex::try_quote(&plain(word)).map_or_else(|_| "''".to_owned(), Cow::into_owned)
}

pub fn warn(message: impl Display) {
    anstream::eprintln!("warning: {}", plain(&message.to_string()));
}

/// `1 Pod` or `2 Pods`.
pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Ok,
    /// Its turn has not come, or it needs no fix.
    Waiting,
    /// Worth a look only if something does not work.
    Hint,
    Warning,
    /// It could not be checked.
    Unknown,
    Stuck,
}

/// The result of one check.
#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub subject: String,
    pub state: State,
    pub detail: String,
    /// A command.
    pub fix: Option<String>,
}

impl Finding {
    pub fn new(subject: impl ToString, state: State, detail: impl ToString) -> Self {
        Self {
            subject: subject.to_string(),
            state,
            detail: detail.to_string(),
            fix: None,
        }
    }

    pub fn stuck(subject: impl ToString, detail: impl ToString, fix: impl ToString) -> Self {
        Self {
            fix: Some(fix.to_string()),
            ..Self::new(subject, State::Stuck, detail)
        }
    }

    pub fn is_fault(&self) -> bool {
        matches!(self.state, State::Unknown | State::Stuck)
    }

    /// Turns an error into `Unknown`, so that what could not be read is never reported as missing.
    pub fn or_unknown(subject: &str, checked: Result<Self, impl Display>) -> Self {
        checked.unwrap_or_else(|error| {
            Self::new(
                subject,
                State::Unknown,
                format_args!("cannot be checked: {error}"),
            )
        })
    }
}

pub fn findings(title: &str, findings: &[Finding]) -> String {
    let row = |it: &Finding| {
        let fix = it
            .fix
            .iter()
            .map(|fix| vec![String::new(), String::new(), format!("$ {fix}")]);
        [vec![
            it.subject.clone(),
            format!("{:?}", it.state).to_lowercase(),
            it.detail.clone(),
        ]]
        .into_iter()
        .chain(fix)
        .collect::<Vec<_>>()
    };
    table(
        &[title, "STATE", "DETAIL"],
        findings.iter().flat_map(row).collect(),
    )
}

pub fn table(titles: &[&str], mut rows: Vec<Vec<String>>) -> String {
    rows.insert(0, titles.iter().map(ToString::to_string).collect());
    rows.iter_mut()
        .flatten()
        .for_each(|cell| *cell = plain(cell));
    let width = |column: usize| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(|cell| cell.chars().count())
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<_> = (0..titles.len())
        .map(|column| {
            if column + 1 < titles.len() {
                width(column) + 3
            } else {
                0
            }
        })
        .collect();
    let line = |(number, row): (usize, &Vec<String>)| {
        let cell = |(cell, width): (&String, &usize)| {
            let style = match cell.as_str() {
                _ if number == 0 => Style::new().bold(),
                "ok" => AnsiColor::Green.on_default(),
                "warning" | "unknown" => AnsiColor::Yellow.on_default(),
                "stuck" => AnsiColor::Red.on_default().bold(),
                _ => Style::new(),
            };
            format!("{style}{cell:width$}{style:#}")
        };
        row.iter().zip(&widths).map(cell).collect::<String>() + "\n"
    };
    rows.iter().enumerate().map(line).collect()
}

/// `5m ago` or `in 3h20m`.
pub fn relative(time: Timestamp) -> String {
    let distance = time.duration_since(Timestamp::now());
    if distance.is_positive() {
        format!("in {}", roughly(distance.unsigned_abs()))
    } else {
        format!("{} ago", roughly(distance.unsigned_abs()))
    }
}

pub fn roughly(time: Duration) -> Spelled {
    let unit = match time.as_secs() {
        0..3600 => 1,
        3600..86400 => 60,
        _ => 3600,
    };
    Spelled(Duration::from_secs(time.as_secs() / unit * unit))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_format_passes_on_what_would_steer_a_terminal() {
        let hostile = "a\u{1b}[2J\u{9b}2J\u{7f}\rb";
        let json = escaped(&serde_json::to_string(hostile).unwrap());
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), hostile);
        let yaml = serde_saphyr::to_string(&hostile).unwrap();
        for text in [plain(hostile), json, yaml] {
            assert!(!text.trim_end().contains(steers_terminal), "{text:?}");
        }
    }

    #[test]
    fn a_name_stays_one_word_of_a_command() {
        for (name, word) in [
            ("web-1.a", "web-1.a"),
            ("a; rm x", "'a; rm x'"),
            ("$(id)\n", "'$(id) '"),
        ] {
            assert_eq!(quoted(name), word);
        }
    }
}
