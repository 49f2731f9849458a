//! Creates the CAs of classes with `autoGenerate`, adds their successors, and prunes the dead.

use std::fmt;

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use keyrail_kube::{call, save, work_off};
use keyrail_pki::{Authority, stored};
use keyrail_volume::ObjectName;
use kube::{Api, ResourceExt};

use crate::{
    Knowledge,
    backend::auto_tls::{
        AutoTls, Rotation,
        schedule::{Hastened, Term},
        store::{self, Cas, LEDGER},
    },
    class::Class,
    watches::Contents,
};

/// secret-operator's, because people and their scripts recognise the CA by it.
const COMMON_NAME: &str = "secret-operator self-signed";

/// The class, and how many CAs it had, so that the next step need not wait for the last one's rest.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Upkeep(ObjectName, usize);

impl fmt::Display for Upkeep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "write the CA of SecretClass {}", self.0)
    }
}

pub async fn keep(known: &Knowledge) {
    let upkeep = |class: &Class| {
        let settings = class.auto_tls().filter(|settings| settings.is_generated)?;
        let Some(store) = known.backends.signer.stores.peek(&settings.place()).ok()? else {
            return Some(Upkeep(class.name.clone(), 0));
        };
        // A Secret that cannot be read is someone's mistake to mend, and is never written over.
        let cas = store.as_ref().as_ref().ok()?;
        is_due(class, settings, cas, Timestamp::now())
            .then(|| Upkeep(class.name.clone(), cas.terms.len()))
    };
    let mut changes = known.classes.changes();
    let write = async |Upkeep(name, _): &Upkeep| {
        write(known, name)
            .await
            .map_err(|error| format!("{error:#}"))
    };
    work_off(
        || {
            known
                .classes
                .usable()
                .iter()
                .filter_map(|class| upkeep(class))
                .collect()
        },
        async || changes.any().await,
        write,
    )
    .await;
}

fn is_due(class: &Class, settings: &AutoTls, cas: &Cas, now: Timestamp) -> bool {
    cas.is_legacy
        || settings.timing.needs_successor(&cas.terms, now)
        || new_rotation(class, settings, cas).is_some()
        || cas
            .terms
            .iter()
            .zip(&cas.can_drop)
            .any(|(term, can_drop)| *can_drop && is_dead(term, now))
}

/// For every class, however long it keeps a CA in its bundle.
fn is_dead(term: &Term, now: Timestamp) -> bool {
    term.expires <= now || term.hastened.retires.is_some_and(|retires| retires <= now)
}

fn new_rotation<'a>(class: &Class, settings: &'a AutoTls, cas: &Cas) -> Option<&'a Rotation> {
    let last = cas.ledger.requests.get(class.name.as_str());
    settings
        .rotation
        .as_ref()
        .filter(|rotation| rotation.within.is_ok() && last != Some(&rotation.request))
}

async fn write(known: &Knowledge, name: &ObjectName) -> anyhow::Result<()> {
    let class = known.classes.get(name).map_err(anyhow::Error::msg)?;
    let Some(settings) = class.auto_tls().filter(|settings| settings.is_generated) else {
        return Ok(());
    };
    let secrets = Api::<Secret>::namespaced(known.client.clone(), &settings.secret.namespace);
    let mut secret = call(secrets.get_opt(&settings.secret.name))
        .await?
        .unwrap_or_default();
    let (contents, now) = (Contents::from(secret.clone()), Timestamp::now());
    let cas = store::read(&contents)?;
    if !is_due(&class, settings, &cas, now) {
        return Ok(());
    }
    let (rotation, mut ledger, mut successor) = (
        new_rotation(&class, settings, &cas),
        cas.ledger.clone(),
        None,
    );
    if rotation.is_some() || settings.timing.needs_successor(&cas.terms, now) {
        let (key_type, expiry) = (settings.key_type, now + settings.timing.lifetime);
        successor = Some(
            tokio::task::spawn_blocking(move || {
                Authority::generate(COMMON_NAME, key_type, now, expiry)
            })
            .await??,
        );
    }
    if let Some((rotation, successor)) = rotation.zip(successor.as_ref()) {
        // Classes may share a Secret, and the volumes of all of them must be waited for.
        let in_use = |class: &Class| {
            Some(known.backends.signer.longest_in_use(
                class,
                class.auto_tls().filter(|it| it.secret == settings.secret)?,
            ))
        };
        let in_use = known
            .classes
            .usable()
            .iter()
            .filter_map(|class| in_use(class))
            .max()
            .unwrap_or_default();
        let (signs_from, retires) = settings.timing.hasten(
            in_use,
            rotation.within.clone().unwrap_or_default(),
            Timestamp::now(),
        );
        for old in &cas.authorities {
            let hastened = ledger
                .cas
                .entry(old.certificate().fingerprint())
                .or_default();
            hastened.retires = Some(
                hastened
                    .retires
                    .map_or(retires, |earlier| earlier.min(retires)),
            );
        }
        ledger.cas.insert(
            successor.certificate().fingerprint(),
            Hastened {
                signs_from: Some(signs_from),
                retires: None,
            },
        );
        ledger
            .requests
            .insert(name.to_string(), rotation.request.clone());
    }
    let data = stored::rewrite(&contents.data, successor.as_ref(), |ca| {
        is_dead(&store::term(ca, &ledger), now)
    })?;
    let kept: Vec<_> = stored::read(&data)?
        .iter()
        .map(|ca| ca.certificate().fingerprint())
        .collect();
    ledger
        .cas
        .retain(|fingerprint, _| kept.contains(fingerprint));
    if ledger != cas.ledger {
        secret
            .annotations_mut()
            .insert(LEDGER.to_owned(), serde_json::to_string(&ledger)?);
    }
    secret.metadata.name = Some(settings.secret.name.clone());
    secret.data = Some(
        data.into_iter()
            .map(|(entry, value)| (entry, ByteString(value)))
            .collect(),
    );
    save(&secrets, &secret).await?;
    tracing::info!(secret = %settings.secret, new_ca = successor.is_some(), cas = kept.len(), "wrote a CA Secret");
    Ok(())
}
