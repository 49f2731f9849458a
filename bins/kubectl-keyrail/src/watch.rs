//! `--watch`. An answer rests on many kinds of object, so it is worked out again after a pause.

use std::time::Duration;

use anyhow::Result;

use crate::output::{self, Format, Report};

/// Prints the answer. With an `interval`, prints each later one that differs, until it is stopped
/// or nobody reads.
pub async fn print<R: Report>(
    format: Format,
    interval: Option<Duration>,
    answer: impl AsyncFn() -> Result<R>,
) -> Result<bool> {
    let first = answer().await?;
    let mut is_well = format.print(&first)?;
    let Some(interval) = interval else {
        return Ok(is_well);
    };
    let mut shown = serde_json::to_string(&first)?;
    loop {
        tokio::time::sleep(interval).await;
        // The object may be gone only until its successor comes, and the API server for a moment.
        let report = answer().await;
        let now = match &report {
            Ok(report) => serde_json::to_string(report)?,
            Err(error) => format!("{error:#}"),
        };
        match report {
            _ if now == shown => {}
            Ok(report) if format.write(&report)? => is_well = report.is_well(),
            Ok(_) => return Ok(is_well),
            Err(_) => output::warn(&now),
        }
        shown = now;
    }
}
