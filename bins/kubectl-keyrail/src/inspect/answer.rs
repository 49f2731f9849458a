//! What `inspect` has found, in order of expiry, and in words.

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use keyrail_api::summary::{ProgramSummary, Version, VolumeReport, VolumeSummary};
use keyrail_volume::options::Renewal;
use kube::ResourceExt;
use serde::Serialize;

use crate::output::{self, Report};

#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    /// For one Pod that was named.
    One(Inspection),
    Many {
        subject: String,
        items: Vec<Inspection>,
        /// Set if only the volumes that expire by then are left.
        #[serde(rename = "expiringBy", skip_serializing_if = "Option::is_none")]
        expiring_by: Option<Timestamp>,
    },
}

/// What does not expire comes last.
fn expiry(volume: &VolumeReport) -> Timestamp {
    volume.summary.expires_at().unwrap_or(Timestamp::MAX)
}

impl Answer {
    pub fn sort(&mut self) {
        let items = match self {
            Self::One(one) => std::slice::from_mut(one),
            Self::Many { items, .. } => items,
        };
        items
            .iter_mut()
            .for_each(|it| it.volumes.sort_by_key(expiry));
        items.sort_by_key(|it| it.volumes.first().map_or(Timestamp::MAX, expiry));
    }

    /// A Pod that could not be inspected stays, since its certificate may be among those.
    pub fn expiring_by(self, time: Timestamp) -> Self {
        let (subject, mut items) = match self {
            Self::One(one) => (format!("Pod {}/{}", one.namespace, one.pod), vec![one]),
            Self::Many { subject, items, .. } => (subject, items),
        };
        items.retain_mut(|item| {
            item.volumes
                .retain(|it| it.summary.expires_at().is_some_and(|it| it <= time));
            !item.volumes.is_empty() || item.error.is_some()
        });
        Self::Many {
            subject,
            items,
            expiring_by: Some(time),
        }
    }
}

#[derive(Serialize)]
pub struct Inspection {
    namespace: String,
    pod: String,
    volumes: Vec<VolumeReport>,
    /// Why this Pod, one of several, could not be inspected.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

const TITLES: [&str; 9] = [
    "VOLUME",
    "CLASS",
    "ISSUER",
    "EXPIRES",
    "PROGRAM HOLDS",
    "NEXT RENEWAL",
    "SERIAL",
    "SUBJECT",
    "NAMES",
];
const NO_RECORD: &str =
    "Its node has no volume of this Pod on record. If it waits, try `kubectl keyrail explain`.";

impl Report for Answer {
    fn text(&self) -> String {
        match self {
            Self::One(one) if one.volumes.is_empty() => format!("{NO_RECORD}\n"),
            Self::One(one) => {
                let rows = one.volumes.iter().map(|it| row(&it.summary)).collect();
                let remarks = one
                    .remarks()
                    .map(|it| format!("\n{}\n", output::plain(&it)));
                output::table(&TITLES, rows) + &String::from_iter(remarks)
            }
            Self::Many {
                subject,
                items,
                expiring_by: Some(time),
            } if items.is_empty() => {
                format!(
                    "No certificate in use in {} expires by {time:.0}.\n",
                    output::plain(subject)
                )
            }
            Self::Many { subject, items, .. } if items.is_empty() => {
                format!(
                    "No running Pod of {} has a certificate, keytab or copied Secret.\n",
                    output::plain(subject)
                )
            }
            Self::Many { items, .. } => text_of_many(items),
        }
    }

    fn is_well(&self) -> bool {
        match self {
            Self::One(one) => one.is_well(),
            Self::Many {
                items,
                expiring_by: Some(_),
                ..
            } => items.is_empty(),
            Self::Many { items, .. } => items.iter().all(Inspection::is_well),
        }
    }
}

fn text_of_many(items: &[Inspection]) -> String {
    let is_one_namespace = items.iter().all(|it| it.namespace == items[0].namespace);
    let (mut rows, mut remarks) = (Vec::new(), String::new());
    for item in items {
        let pod = match is_one_namespace {
            true => item.pod.clone(),
            false => format!("{}/{}", item.namespace, item.pod),
        };
        for volume in &item.volumes {
            rows.push((
                expiry(volume),
                [vec![pod.clone()], row(&volume.summary)].concat(),
            ));
        }
        remarks.extend(
            item.remarks()
                .map(|it| format!("{pod}: {}\n", output::plain(&it))),
        );
    }
    if rows.is_empty() {
        return remarks;
    }
    rows.sort_by_key(|(expiry, _)| *expiry);
    let rows = rows.into_iter().map(|(_, row)| row).collect();
    let gap = if remarks.is_empty() { "" } else { "\n" };
    output::table(&[&["POD"], &TITLES[..]].concat(), rows) + gap + &remarks
}

fn row(volume: &VolumeSummary) -> Vec<String> {
    let when = |time: Option<Timestamp>| time.map_or("-".to_owned(), output::relative);
    let certificate = volume.certificate.as_ref();
    let next = match (volume.restart_at, volume.renew_at) {
        (Some(restart), renewal)
            if volume.renewal == Renewal::Restart || renewal.is_none_or(|it| restart < it) =>
        {
            format!("restart {}", output::relative(restart))
        }
        (_, renewal) => when(renewal),
    };
    vec![
        volume.volume.clone(),
        volume.class.clone().unwrap_or("-".to_owned()),
        certificate.map_or("-".to_owned(), |it| it.issuer.clone()),
        when(certificate.map(|it| it.expires_at)),
        volume.program.as_ref().map_or("-".to_owned(), held),
        next,
        certificate
            .and_then(|it| it.serial.clone())
            .unwrap_or("-".to_owned()),
        certificate
            .and_then(|it| it.subject.clone())
            .unwrap_or("-".to_owned()),
        certificate.map_or("-".to_owned(), |it| it.names.join(",")),
    ]
}

fn held(program: &ProgramSummary) -> String {
    match (program.key, program.trust, program.expires_at) {
        (Version::Older, _, Some(expiry)) => format!("older, ends {}", output::relative(expiry)),
        (Version::Older, ..) => "older".to_owned(),
        (_, Version::Older, _) => "older trust".to_owned(),
        (Version::Unopened, Version::Unopened, _) => "nothing".to_owned(),
        _ => "the same".to_owned(),
    }
}

impl Inspection {
    pub fn new(pod: &Pod, volumes: Vec<VolumeReport>, error: Option<String>) -> Self {
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.name_any(),
            volumes,
            error,
        }
    }

    fn remarks(&self) -> impl Iterator<Item = String> {
        let troubles = self.volumes.iter().filter_map(|it| {
            let trouble = it.trouble.as_ref()?;
            Some(format!(
                "{}: volume {}: {trouble}",
                trouble.reason, it.summary.volume
            ))
        });
        let absence = self.volumes.is_empty().then(|| NO_RECORD.to_owned());
        troubles.chain(self.error.clone().or(absence))
    }

    fn is_well(&self) -> bool {
        let is_in_order =
            |volume: &VolumeReport| volume.trouble.is_none() && expiry(volume) > Timestamp::now();
        !self.volumes.is_empty() && self.volumes.iter().all(is_in_order)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, object};

    fn answer() -> Answer {
        let item = |name: &str, of_files, of_program: Option<i64>| {
            let key = of_program.map_or("current", |_| "older");
            let volume = json!({
                "volume": "tls", "class": "services", "renewal": "in-place",
                "certificate": {"names": [], "issuer": "", "expiresAt": at(of_files)},
                "program": {"key": key, "trust": "current", "expiresAt": of_program.map(at)},
            });
            let pod = object(json!({"metadata": {"name": name}}));
            Inspection::new(&pod, vec![object(volume)], None)
        };
        let mut answer = Answer::Many {
            subject: "shop".to_owned(),
            items: vec![
                item("late", 900, None),
                item("soon", 500, None),
                item("stale", 950, Some(100)),
            ],
            expiring_by: None,
        };
        answer.sort();
        answer
    }

    #[test]
    fn the_certificate_in_use_decides_the_order_and_what_expires_soon() {
        let pods = |answer: &Answer| {
            let text = anstream::adapter::strip_str(&answer.text()).to_string();
            Vec::from_iter(
                text.lines()
                    .skip(1)
                    .flat_map(|it| it.split(' ').next().map(str::to_owned)),
            )
        };
        assert_eq!(pods(&answer()), ["stale", "soon", "late"]);
        let text = answer().text();
        assert!(
            text.contains("services") && text.contains("older, ends") && text.contains("the same")
        );
        let some = answer().expiring_by(at(500));
        assert_eq!(
            (pods(&some), some.is_well()),
            (vec!["stale".to_owned(), "soon".to_owned()], false)
        );
        assert!(answer().expiring_by(at(99)).is_well());
    }
}
