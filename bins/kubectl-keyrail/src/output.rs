//! Tables and colour for people, and JSON for scripts.

use std::{io::Write, time::Duration};

use anstyle::{AnsiColor, Style};
use jiff::Timestamp;
use keyrail_volume::duration::Spelled;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
}

pub trait Report: Serialize {
    fn text(&self) -> String;
    fn is_well(&self) -> bool;
}

impl Format {
    /// Colour is dropped for a pipe, and with `NO_COLOR`.
    pub fn print(self, report: &impl Report) -> anyhow::Result<bool> {
        let text = if self == Self::Json {
            serde_json::to_string_pretty(report)? + "\n"
        } else {
            report.text()
        };
        match anstream::stdout().write_all(text.as_bytes()) {
            Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(report.is_well()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum State {
    Ok,
    /// Its turn has not come, or it needs no fix.
    Waiting,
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
    pub fn or_unknown(subject: &str, checked: Result<Self, impl std::fmt::Display>) -> Self {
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
    // Cells hold what others wrote into objects, which must not steer the terminal.
    rows.iter_mut()
        .flatten()
        .for_each(|cell| *cell = cell.replace(char::is_control, " "));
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
