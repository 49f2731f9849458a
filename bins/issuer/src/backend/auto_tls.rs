//! The autoTls backend: signs the node's public key with a CA from a Secret.

mod roots;
pub mod schedule;
mod settings;
pub mod store;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use keyrail_bus::issue::{Body, Content, Revision, Times, Verdict};
use keyrail_pki::{Authority, Certificate, KeyType, Leaf, Usage, files::Tls};
use keyrail_volume::{
    File, Notice, ObjectName,
    duration::{MINUTE, Spelled},
    keys,
    lifetime::{Cap, Lifetime, Wishes},
    options::{BadOption, Format, Output, Password, Renewal},
};
use kube::Client;
use parking_lot::Mutex;
pub use settings::{AutoTls, Rotation};

use self::{
    roots::Roots,
    schedule::Choice,
    store::{Cas, Store},
};
use crate::{
    class::Class,
    order::{Order, digest},
    pods::Pods,
    watches::{Place, Watches},
};

const COMMON_NAME: &str = "generated certificate for pod";
/// Three times the public web's roots.
const MAX_BUNDLE: usize = 500;
const THROWAWAY_LIFETIME: Duration = MINUTE.saturating_mul(5);
/// A rotation makes every volume ask, and each answer must not look at every Pod.
const SURVEY_LASTS: Duration = Duration::from_secs(5);

pub struct Signer {
    pub stores: Watches<Store>,
    roots: Watches<Roots>,
    pods: Arc<Pods>,
    /// For each class, a recent `longest_in_use`.
    surveys: Mutex<HashMap<ObjectName, (Instant, Duration)>>,
}

/// What a class trusts at one moment.
struct Trust {
    cas: Arc<Cas>,
    bundle: Vec<Certificate>,
    /// The fingerprints of the keys of the class's own CAs in it.
    authorities: Vec<String>,
    warnings: Vec<Notice>,
}

impl Signer {
    pub fn new(client: &Client, pods: Arc<Pods>) -> Self {
        Self {
            stores: Watches::new(client, |it| store::read(&it)),
            roots: Watches::new(client, Roots::read),
            pods,
            surveys: Mutex::default(),
        }
    }

    pub async fn issue(
        &self,
        settings: &AutoTls,
        mut order: Order<'_>,
    ) -> Result<Content, Verdict> {
        let (class, is_throwaway) = (order.class, order.question.pod_is_deleting);
        check_format(&order.options.output).map_err(Verdict::Refused)?;
        self.warm_up(settings).await;
        let now = Timestamp::now();
        let Trust {
            cas,
            bundle,
            authorities,
            warnings,
        } = self.trust(class, settings, now).map_err(Verdict::Waiting)?;
        order.warnings.extend(warnings);
        let wishes = match is_throwaway {
            true => Wishes {
                lifetime: Some(THROWAWAY_LIFETIME),
                ..Wishes::default()
            },
            false => order.options.lifetime,
        };
        let choice = self
            .choose(class, settings, &cas, wishes.wanted(), now)
            .map_err(Verdict::Waiting)?;
        let authority = &cas.authorities[choice.position];
        fit_constraints(&mut order, settings, authority).map_err(Verdict::Refused)?;

        let source = digest(bundle.iter().map(Certificate::der));
        let revision = Revision {
            authorities,
            ..order.revision(&format!("{source} {:?}", settings.key_type))
        };
        order.answer_check(&revision, |held| {
            first_unknown_signer(settings, &cas, &held.authorities, now)
        })?;
        let lifetime = grant(&mut order, settings, wishes, &choice)
            .map_err(|fault| Verdict::Refused(fault.into()))?;
        // X.509 counts in whole seconds, so the times that follow from the expiry do too.
        let expiry = Timestamp::from_second((now + lifetime.valid_for).as_second()).unwrap_or(now);
        let mut chain = Vec::new();
        if order.options.output.private_parts {
            let key_type = if is_throwaway {
                KeyType::P256
            } else {
                settings.key_type
            };
            let public_key = order
                .question
                .public_key
                .as_ref()
                .filter(|key| key.key_type() == Some(key_type));
            let leaf = authority.sign(&Leaf {
                public_key: public_key.ok_or(Verdict::NeedsKey(key_type))?,
                common_name: COMMON_NAME,
                domain_components: &order.domain_components,
                addresses: &order.names,
                usage: Usage::Both,
                now,
                not_after: expiry,
            });
            chain
                .push(leaf.map_err(|fault| Verdict::Refused(Notice::new("SigningFailed", fault)))?);
            chain.extend(authority.chain().cloned());
        }
        let after = |time: Duration| expiry - (lifetime.valid_for - time);
        let times = Times {
            restart_at: (order.renewal == Renewal::Restart).then(|| after(lifetime.restart_after)),
            renew_at: Some(after(lifetime.renew_after(order.renewal))),
            expires_at: Some(expiry),
        };
        let body = Body::Certificate {
            chain,
            trust: bundle,
            password: order.password.clone(),
        };
        Ok(order.content(
            body,
            revision,
            if is_throwaway {
                Times::default()
            } else {
                times
            },
        ))
    }

    /// A warning, if the class serves less well than it should.
    pub fn health(&self, class: &Class, settings: &AutoTls) -> Result<Option<Notice>, Notice> {
        let now = Timestamp::now();
        let trust = self.trust(class, settings, now)?;
        let longest = settings.timing.longest_certificate();
        let choice = settings
            .timing
            .choose(
                &trust.cas.terms(settings.is_generated),
                longest,
                now,
                || longest,
            )
            .ok_or_else(|| no_signer(class, settings))?;
        Ok((choice.is_cut && !choice.has_successor).then(|| running_out(class, settings)))
    }

    pub fn fingerprint(&self, class: &Class, settings: &AutoTls) -> String {
        let trust = self.trust(class, settings, Timestamp::now());
        trust.map_or_else(
            |cause| cause.message,
            |trust| digest(trust.bundle.iter().map(Certificate::der)),
        )
    }

    pub fn trust_files(
        &self,
        class: &Class,
        settings: &AutoTls,
        output: &Output,
    ) -> Result<Vec<File>, Notice> {
        check_format(output)?;
        let trust = &self.trust(class, settings, Timestamp::now())?.bundle;
        Tls {
            trust,
            chain: &[],
            key: None,
        }
        .files(output, &Password::default())
        .map_err(|error| Notice::new("WriteFailed", error))
    }

    pub fn cas(&self, class: &Class, settings: &AutoTls) -> Result<Arc<Cas>, Notice> {
        let absent = match settings.is_generated {
            true => {
                "it does not exist yet. The issuer creates it; if this lasts, check that its namespace exists"
            }
            false => "it does not exist: create it, or set ca.autoGenerate",
        };
        let store = self
            .stores
            .peek(&settings.place())?
            .ok_or_else(|| ca_notice(class, settings, absent))?;
        store
            .as_ref()
            .clone()
            .map_err(|fault| ca_notice(class, settings, fault))
    }

    /// No certificate of the class that is in use lasts longer.
    pub fn longest_in_use(&self, class: &Class, settings: &AutoTls) -> Duration {
        self.pods
            .longest_lifetime(&class.name)
            .unwrap_or(Duration::MAX)
            .min(settings.timing.longest_certificate())
    }

    fn lately_in_use(&self, class: &Class, settings: &AutoTls) -> Duration {
        let mut surveys = self.surveys.lock();
        surveys.retain(|_, (taken, _)| taken.elapsed() < SURVEY_LASTS);
        surveys
            .entry(class.name.clone())
            .or_insert_with(|| (Instant::now(), self.longest_in_use(class, settings)))
            .1
    }

    pub fn close_unused_watches(&self) {
        self.stores.close_unused();
        self.roots.close_unused();
    }

    async fn warm_up(&self, settings: &AutoTls) {
        let roots =
            futures::future::join_all(settings.roots.iter().map(|place| self.roots.warm_up(place)));
        let place = settings.place();
        tokio::join!(self.stores.warm_up(&place), roots);
    }

    fn choose(
        &self,
        class: &Class,
        settings: &AutoTls,
        cas: &Cas,
        wanted: Duration,
        now: Timestamp,
    ) -> Result<Choice, Notice> {
        let choice = settings
            .timing
            .choose(&cas.terms(settings.is_generated), wanted, now, || {
                self.lately_in_use(class, settings)
            });
        choice.ok_or_else(|| no_signer(class, settings))
    }

    fn trust(&self, class: &Class, settings: &AutoTls, now: Timestamp) -> Result<Trust, Notice> {
        // All are looked at first, so that all of their watches stay open.
        let roots: Vec<_> = settings
            .roots
            .iter()
            .map(|place| (place, self.roots.peek(place)))
            .collect();
        let cas = self.cas(class, settings)?;
        let own = cas
            .authorities
            .iter()
            .zip(&cas.terms)
            .filter(|(_, term)| settings.timing.is_trusted(term, now));
        let mut bundle: Vec<_> = own
            .map(|(authority, _)| authority.certificate().clone())
            .collect();
        if bundle.is_empty() {
            return Err(no_signer(class, settings));
        }
        let (authorities, mut warnings) = (
            bundle
                .iter()
                .map(|ca| ca.public_key().fingerprint())
                .collect(),
            Vec::new(),
        );
        for (place, found) in roots {
            let found =
                found?.ok_or_else(|| root_notice(class, place, "it does not exist: create it"))?;
            for root in found
                .certificates
                .as_ref()
                .map_err(|fault| root_notice(class, place, fault))?
            {
                if root.not_after() - settings.timing.retirement > now && !bundle.contains(root) {
                    bundle.push(root.clone());
                }
            }
            if bundle.len() > MAX_BUNDLE {
                return Err(root_notice(
                    class,
                    place,
                    &format!("with it the bundle has over {MAX_BUNDLE} certificates: remove some"),
                ));
            }
            warnings.extend(found.skipped.iter().map(|key| {
                Notice::new(
                    "TrustRootSkipped",
                    format_args!(
                        "key {key} of {place} is skipped: a trust root's key ends in .crt or .der"
                    ),
                )
            }));
        }
        Ok(Trust {
            cas,
            bundle,
            authorities,
            warnings,
        })
    }
}

/// When a CA may sign that a volume with the keys `held` does not trust.
fn first_unknown_signer(
    settings: &AutoTls,
    cas: &Cas,
    held: &[String],
    now: Timestamp,
) -> Option<Timestamp> {
    let (timing, terms) = (&settings.timing, cas.terms(settings.is_generated));
    let is_unknown = |(authority, term): &(&Authority, &schedule::Term)| match held {
        // Of a volume that another driver wrote, it is known only that it is older than any rotation on demand.
        [] => term.hastened.signs_from.is_some(),
        _ => !held.contains(&authority.certificate().public_key().fingerprint()),
    };
    let unknown = cas
        .authorities
        .iter()
        .zip(&terms)
        .filter(is_unknown)
        .filter(|(_, term)| timing.is_trusted(term, now));
    let first = unknown
        .map(|(_, term)| timing.signs_from(term, &terms, now, timing.longest_certificate()))
        .min()?;
    // A CA that was replaced outright signs already. Its Pods must still not all go in the same second.
    Some(if first > now {
        first
    } else {
        now + timing.margin() * 2
    })
}

fn check_format(output: &Output) -> Result<(), Notice> {
    match output.format {
        Some(Format::Kerberos) => Err(BadOption::value(
            keys::FORMAT,
            "kerberos",
            "an autoTls class gives tls-pem or tls-pkcs12",
        )
        .into()),
        _ => Ok(()),
    }
}

/// A certificate that breaks its CA's constraints would mount, and then fail to verify.
fn fit_constraints(
    order: &mut Order<'_>,
    settings: &AutoTls,
    authority: &Authority,
) -> Result<(), Notice> {
    let constraints = format!("the name constraints of the CA in {}", settings.place());
    let refusal =
        |what: String| Notice::new("NameNotPermitted", format_args!("{constraints} {what}"));
    if !order.options.output.private_parts {
        return Ok(());
    }
    if !authority.permits_any_subject() {
        return Err(refusal(
            "limit a certificate's subject, which is fixed: use a CA without directoryName constraints".to_owned(),
        ));
    }
    let kept = order.keep_allowed(|name| authority.permits(name), &constraints);
    kept.map_err(|name| {
        refusal(format!(
            "forbid {name}: remove the scope that asks for it, or use another CA"
        ))
    })
}

fn grant(
    order: &mut Order<'_>,
    settings: &AutoTls,
    mut wishes: Wishes,
    choice: &Choice,
) -> Result<Lifetime, BadOption> {
    let (name, timing) = (&order.class.name, &settings.timing);
    let set_by = if choice.is_cut {
        // A CA that runs out is no fault of the volume's buffer.
        wishes.restart_buffer = wishes
            .restart_buffer
            .filter(|buffer| *buffer < choice.longest / 2);
        format!("the time left on the CA in {}", settings.place())
    } else if timing.longest_allowed == choice.longest {
        format!("maxCertificateLifetime of SecretClass {name}")
    } else {
        format!(
            "SecretClass {name}, which allows a quarter of its CA's active life of {}",
            Spelled(timing.active_life())
        )
    };
    let mut lifetime = wishes.grant(
        &Cap {
            longest: choice.longest,
            set_by,
        },
        fastrand::f64(),
    )?;
    let running_out =
        (choice.is_cut && !choice.has_successor).then(|| running_out(order.class, settings));
    order.warnings.extend(
        running_out
            .or(lifetime.cut.take())
            .filter(|_| !order.question.pod_is_deleting),
    );
    Ok(lifetime)
}

fn running_out(class: &Class, settings: &AutoTls) -> Notice {
    let (name, place) = (&class.name, settings.place());
    Notice::new(
        "CaRunningOut",
        format_args!(
            "certificates are cut short, as the CA of SecretClass {name} ends soon: add a successor to {place}"
        ),
    )
}

fn no_signer(class: &Class, settings: &AutoTls) -> Notice {
    let fix = "add a pair 0.ca.crt and 0.ca.key, or set ca.autoGenerate";
    ca_notice(
        class,
        settings,
        format_args!("it holds no CA that is valid and not yet retired: {fix}"),
    )
}

fn ca_notice(class: &Class, settings: &AutoTls, cause: impl std::fmt::Display) -> Notice {
    Notice::new(
        "WaitingForCa",
        format_args!(
            "waiting for {}, the CA of SecretClass {}: {cause}",
            settings.place(),
            class.name
        ),
    )
}

fn root_notice(class: &Class, place: &Place, cause: &str) -> Notice {
    Notice::new(
        "WaitingForTrustRoot",
        format_args!(
            "waiting for {place}, a trust root of SecretClass {}: {cause}",
            class.name
        ),
    )
}
