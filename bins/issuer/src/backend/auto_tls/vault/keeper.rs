//! Keeps an intermediate ready under each root that a class trusts. Every replica runs it, because
//! no key leaves the process that made it.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use keyrail_kube::run_work_queue;
use keyrail_pki::{Authority, CLOCK_SKEW, Certificate, PrivateKey, chain};
use keyrail_runtime::{Metrics, clock};
use keyrail_volume::{Notice, ObjectName, Reason};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep_until};

use super::{
    Intermediate, Observed, Tokens, Upstream, Vault,
    client::{Client, Issuer},
    fault::Fault,
    gauges::Gauges,
};
use crate::{backend::auto_tls::AutoTls, class::Class, context::Context, digest::digest};

const RETRY_AFTER: Duration = Duration::from_secs(10);
/// For a Vault that lacks a feature. Each try leaves a certificate in its storage.
const RETRY_UNSUPPORTED_AFTER: Duration = Duration::from_secs(3600);
/// Vault counts an intermediate's start and end from two readings of its clock.
const ROUNDING: Duration = Duration::from_secs(5);

/// A class, with a digest of its settings and roots, so that a change makes a new job.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Round(ObjectName, String);

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ask Vault for SecretClass {}", self.0)
    }
}

fn under_vault(class: &Class) -> Option<&AutoTls> {
    let class = class.ca()?;
    class.settings.vaults().next().map(|_| class)
}

pub async fn run(context: &Context, tokens: &Tokens, metrics: &Metrics) {
    let (gauges, resting) = (Gauges::new(metrics), Mutex::new(HashMap::new()));
    let due = || {
        let classes = context.classes.usable();
        let classes: Vec<_> = classes.iter().filter_map(|it| under_vault(it)).collect();
        // An invalid class keeps its keys, as it may be mended while Vault is down.
        context
            .backends
            .auto_tls
            .upstreams
            .lock()
            .retain(|name, _| {
                let entry = context.classes.entry(name.as_str());
                entry.is_some_and(|it| {
                    it.class
                        .as_ref()
                        .map_or(true, |it| under_vault(it).is_some())
                })
            });
        gauges.show(&classes);
        let mut resting = resting.lock();
        resting.retain(|_, until| Instant::now() < *until);
        let rounds = classes.iter().filter_map(|class| round_of(class));
        rounds
            .filter(|round| !resting.contains_key(round))
            .collect()
    };
    let perform = async |round: &Round| {
        let class = context.classes.get(&round.0)?;
        let Some(class) = under_vault(&class) else {
            return Ok(());
        };
        let keeper = Keeper {
            class,
            tokens,
            is_only_server: servers(context) == 1,
            before: class.upstream(),
            unsupported: Mutex::new(class.upstream().unsupported.clone()),
        };
        let upstream = keeper.round().await;
        // A round for the class's new settings may have overtaken this one.
        let current = context.classes.get(&round.0)?;
        if under_vault(&current).and_then(round_of).as_ref() != Some(round) {
            return Ok(());
        }
        if upstream.fault != keeper.before.fault {
            match &upstream.fault {
                Some(fault) => {
                    tracing::warn!(class = %class.name, reason = fault.reason, "{fault}")
                }
                None => tracing::info!(class = %class.name, "Vault is in order again"),
            }
        }
        let pause = keeper.pause(&upstream);
        let mut upstreams = class.caches.upstreams.lock();
        upstreams.insert(class.name.clone(), Arc::new(upstream));
        drop(upstreams);
        resting.lock().insert(round.clone(), Instant::now() + pause);
        context.inputs_changed.raise();
        Ok::<_, Notice>(())
    };
    let mut changes = context.classes_changed.subscribe();
    let changed = async || {
        let next = resting.lock().values().min().copied();
        tokio::select! {
            () = changes.any() => {}
            () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
        }
    };
    run_work_queue(due, changed, perform).await;
}

/// How many servers the classes name.
fn servers(context: &Context) -> usize {
    let classes = context.classes.usable();
    let vaults = classes
        .iter()
        .filter_map(|it| under_vault(it))
        .flat_map(|it| it.settings.vaults());
    HashSet::<_>::from_iter(vaults.map(|it| &it.server)).len()
}

/// `None` while a watch has yet to answer.
fn round_of(class: &AutoTls) -> Option<Round> {
    let settings = &class.settings;
    let mut inputs = vec![format!("{:?} {:?}", settings.vault, settings.key_type)];
    let mut is_starting = class.ca_secret().is_err_and(|it| it.is(Reason::Starting));
    for vault in settings.vaults() {
        let cas = class.server_cas(vault);
        is_starting |= cas.as_ref().is_err_and(|it| it.is(Reason::Starting));
        inputs.extend(cas.iter().flatten().map(Certificate::fingerprint));
    }
    let roots = class.trusted_roots(clock::now());
    inputs.extend(roots.iter().map(|it| it.certificate.fingerprint()));
    (!is_starting).then(|| Round(class.name.clone(), digest(inputs)))
}

struct Keeper<'a> {
    class: &'a AutoTls,
    tokens: &'a Tokens,
    /// All classes name the same server, so there is no other that could misuse its token.
    is_only_server: bool,
    before: Arc<Upstream>,
    /// What the next [`Upstream::unsupported`] is to be.
    unsupported: Mutex<HashMap<String, (String, Timestamp)>>,
}

impl Keeper<'_> {
    async fn round(&self) -> Upstream {
        let settings = &self.class.settings;
        let is_recent = |asked: Timestamp| clock::now() < asked + RETRY_UNSUPPORTED_AFTER;
        self.unsupported
            .lock()
            .retain(|_, (_, asked)| is_recent(*asked));
        let mut upstream = Upstream {
            asked_at: clock::now(),
            ..Upstream::default()
        };
        if let Some(vault) = &settings.vault {
            match self.ensure(vault, None).await {
                Ok((root, intermediate)) => {
                    upstream.fault = Fault::of_short(&intermediate).map(|it| it.explain(vault));
                    let fingerprint = root.certificate.fingerprint();
                    upstream.intermediates.insert(fingerprint, Ok(intermediate));
                    upstream.observed = Some(root);
                }
                Err(fault) => upstream.fault = Some(fault),
            }
        }
        // The other roots sign until their successor has reached every volume.
        for root in self.class.trusted_roots(clock::now()) {
            let fingerprint = root.certificate.fingerprint();
            if upstream.intermediates.contains_key(&fingerprint) {
                continue;
            }
            let (held, now) = (self.held(&fingerprint), clock::now());
            let outcome = match (held, settings.vault_of(&root)) {
                (Some(held), _) if !held.is_due(now) => Ok(held),
                (held, Some(vault)) => {
                    let renewed = self.ensure(vault, Some(&root)).await;
                    renewed.map(|(_, new)| new).or_else(|fault| {
                        upstream.fault.get_or_insert_with(|| fault.clone());
                        held.ok_or(fault)
                    })
                }
                (held, None) => held.ok_or_else(|| self.class.unknown_vault()),
            };
            upstream.intermediates.insert(fingerprint, outcome);
        }
        // A root that is not published yet must not cost a new intermediate in each round.
        if upstream.observed.is_none() || self.class.ca_secret().is_err() {
            for (root, held) in &self.before.intermediates {
                let entry = upstream.intermediates.entry(root.clone());
                entry.or_insert_with(|| held.clone());
            }
        }
        upstream.unsupported = self.unsupported.lock().clone();
        upstream
    }

    /// Until the next round, which is also how soon a new root or a sealed Vault is noticed.
    fn pause(&self, upstream: &Upstream) -> Duration {
        let held = upstream.intermediates.values().flatten();
        let usual = held.map(|it| it.lifetime / 12).fold(
            self.class.settings.rotation_policy.margin() / 2,
            Duration::min,
        );
        match upstream.fault {
            Some(_) => usual.min(RETRY_AFTER),
            None => usual,
        }
    }

    fn held(&self, root: &str) -> Option<Arc<Intermediate>> {
        let held = self.before.intermediates.get(root)?.clone().ok();
        held.filter(|it| !it.time_left(clock::now()).is_zero())
    }

    /// A current intermediate under `known`, or else under the root that the spec leads to.
    async fn ensure(
        &self,
        vault: &Vault,
        known: Option<&Observed>,
    ) -> Result<(Observed, Arc<Intermediate>), Notice> {
        let server_cas = self.class.server_cas(vault)?;
        let attempt = async {
            let client = Client::new(vault, &server_cas)?;
            let name = known.map_or(&vault.issuer, |root| &root.issuer);
            let issuer = client.issuer(name).await?;
            let (signer, above) = (&issuer.certificate, &issuer.ca_chain);
            // Vault's chain grows when a root is imported or issued again, and the same key still signs.
            let path = match known {
                Some(root) => chain::path_to(&root.certificate, signer, above),
                None => Some(chain::path(signer, above)),
            };
            let cause = "has another root above that issuer now: wait for the new one to sign";
            let path = path.ok_or_else(|| Fault::Unusable(cause.to_owned()))?;
            let root = Observed {
                certificate: path.last().copied().unwrap_or(signer).clone(),
                vault: vault.id.clone(),
                issuer: issuer.issuer_id.clone(),
            };
            let settings = (&vault.spec, &root.issuer, self.class.settings.key_type);
            let made_for = digest([format!("{settings:?}")]);
            let held = self.held(&root.certificate.fingerprint());
            if let Some(held) =
                held.filter(|it| it.made_for == made_for && !it.is_due(clock::now()))
            {
                return Ok((root, held));
            }
            if let Some((warning, _)) = self.unsupported.lock().get(&made_for) {
                return Err(Fault::Unsupported(warning.clone()));
            }
            let made = self
                .make(vault, &client, &issuer, &path, made_for.clone())
                .await;
            if let Err(Fault::Unsupported(warning)) = &made {
                self.unsupported
                    .lock()
                    .insert(made_for, (warning.clone(), clock::now()));
            }
            Ok((root, Arc::new(made?)))
        };
        attempt.await.map_err(|fault| fault.explain(vault))
    }

    async fn make(
        &self,
        vault: &Vault,
        client: &Client<'_>,
        issuer: &Issuer,
        path: &[&Certificate],
        made_for: String,
    ) -> Result<Intermediate, Fault> {
        let unusable = |cause: &dyn fmt::Display| {
            Fault::Unusable(format!("gives no intermediate that can sign: {cause}"))
        };
        let key_type = self.class.settings.key_type;
        let key = clock::blocking(move || PrivateKey::generate(key_type)).await;
        let key = key
            .map_err(|it| unusable(&it))?
            .map_err(|it| unusable(&it))?;

        let signer = &issuer.certificate;
        let time = signer.not_before()..signer.not_after().min(chain::expiry(path));
        let (backdating, asked) = validity(time, vault.lifetime, clock::now());
        if asked.is_zero() {
            return Err(unusable(
                &"its issuer or a CA above that has expired, so make a new one",
            ));
        }
        let mut request = json!({
            "csr": key.signing_request().map_err(|it| unusable(&it))?,
            // A common name has at most 64 characters.
            "common_name": format!("Keyrail {:.56}", self.class.name.as_str()),
            "exclude_cn_from_sans": true,
            // As text, because a Vault policy can limit a parameter only to values that are text.
            "max_path_length": "0",
            "not_before_duration": backdating.as_secs(),
            "ttl": asked.as_secs(),
        });
        for (parameter, values) in [
            ("permitted_dns_domains", &vault.spec.permitted_dns_domains),
            ("permitted_ip_ranges", &vault.ip_ranges),
            ("permitted_uri_domains", &vault.spec.permitted_uri_domains),
        ] {
            if !values.is_empty() {
                request[parameter] = values.iter().map(|it| it.trim()).collect();
            }
        }
        let certificate = self.sign(vault, client, issuer, request).await?;
        if certificate.path_length() != Some(0) {
            return Err(unusable(&"it is no CA of path length 0"));
        }
        let valid_for = certificate
            .not_after()
            .duration_since(certificate.not_before());
        let lifetime = valid_for.unsigned_abs().saturating_sub(backdating);
        tracing::info!(class = %self.class.name, serial = certificate.serial(), expires = %certificate.not_after(), "got an intermediate");
        let chain = Vec::from_iter([&certificate].iter().chain(path).copied().cloned());
        Ok(Intermediate {
            authority: Authority::among(chain, key).map_err(|it| unusable(&it))?,
            is_signer_ending: asked < vault.lifetime,
            is_capped: lifetime + ROUNDING < asked,
            lifetime,
            made_for,
        })
    }

    /// Logs in with the server's own token. A role may be bound to the common audience instead.
    async fn sign(
        &self,
        vault: &Vault,
        client: &Client<'_>,
        issuer: &Issuer,
        request: Value,
    ) -> Result<Certificate, Fault> {
        let sign = async |jwt| {
            client
                .sign_intermediate(&jwt, &issuer.issuer_id, request.clone())
                .await
        };
        let fault = match async { sign(self.tokens.own(vault).await?).await }.await {
            Err(fault) if fault.is_about_the_token() && self.is_only_server => fault,
            outcome => return outcome,
        };
        let Some(common) = self.tokens.common().await else {
            return Err(fault);
        };
        sign(common).await.map_err(|next| {
            if next.is_about_the_token() {
                fault
            } else {
                next
            }
        })
    }
}

/// How far to backdate an intermediate, and how long it is to last. Vault refuses one that starts
/// before its signer, and may refuse one that ends after it.
fn validity(signer: Range<Timestamp>, wanted: Duration, now: Timestamp) -> (Duration, Duration) {
    let seconds = |from: Timestamp, to: Timestamp| {
        Duration::from_secs(to.duration_since(from).as_secs().try_into().unwrap_or(0))
    };
    // Half, because Vault's clock may be behind ours.
    let age = Duration::from_secs(seconds(signer.start, now).as_secs() / 2);
    (
        age.clamp(Duration::from_secs(1), CLOCK_SKEW.unsigned_abs()),
        wanted.min(seconds(now, signer.end).saturating_sub(ROUNDING)),
    )
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;

    #[test]
    fn an_intermediate_stays_within_its_signers_time() {
        let at = |seconds| {
            Timestamp::UNIX_EPOCH
                + SignedDuration::from_secs(1 << 30)
                + SignedDuration::from_secs(seconds)
        };
        for (now, expected) in [
            (-9, (1, 3600)),
            (31, (15, 3600)),
            (5000, (300, 3600)),
            (9000, (300, 995)),
            (10_001, (300, 0)),
        ] {
            let (backdating, asked) =
                validity(at(0)..at(10_000), Duration::from_secs(3600), at(now));
            assert_eq!(
                (backdating.as_secs(), asked.as_secs()),
                expected,
                "at {now}"
            );
        }
    }
}
