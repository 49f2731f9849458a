//! Handles the issuer's keytab requests, with one background job for each principal.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use futures::future::join_all;
use keyrail_bus::Bus;
use keyrail_kerberos::Keytab;
use keyrail_messages::{
    keytabs::{Access, Account, Database, MakeKeytab},
    listeners::Resolution,
};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, Reason};
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde::Serialize;
use tokio::time::{sleep, timeout};
use zeroize::Zeroizing;

use crate::{
    directory,
    jobs::{Jobs, TooMany},
    kadmin,
    tools::{Failure, Tools},
};

/// How long a request waits for its jobs, so that a fast KDC needs no second request. It is shorter
/// than the time after which the issuer resends.
const RESULT_WAIT: Duration = Duration::from_millis(150);

pub struct KeytabHandler {
    bus: Bus,
    call_timeout: Duration,
    jobs: Jobs<Keytab, Notice>,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl KeytabHandler {
    pub fn new(server: &Server, bus: Bus, call_timeout: Duration, calls_per_realm: usize) -> Self {
        let outcomes = server.metrics.add(
            "principal_fetches",
            "Attempts to get a principal's keys, by outcome",
            Family::default(),
        );
        Self {
            bus,
            call_timeout,
            jobs: Jobs::new(calls_per_realm),
            outcomes,
        }
    }

    pub async fn handle(self: Arc<Self>, request: MakeKeytab) -> Resolution<Keytab> {
        self.gather(request).await.into()
    }

    pub async fn evict_abandoned_jobs(&self) {
        loop {
            sleep(Duration::from_secs(1)).await;
            self.jobs.evict_abandoned();
        }
    }

    async fn gather(
        &self,
        MakeKeytab {
            pass,
            access,
            accounts,
        }: MakeKeytab,
    ) -> Result<Keytab, Notice> {
        if !self
            .bus
            .accepts(&pass)
            .map_err(|error| Notice::new(Reason::KeyrailUnavailable, error))?
        {
            let cause = "the keytab-maker does not know the issuer's pass; this passes once both have the current bus Secrets";
            return Err(Notice::new(Reason::KeyrailUnavailable, cause));
        }
        let lane = format!("{} {:?}", access.realm, access.kdcs);
        let access = Arc::new(access);
        // The job ID includes the admin credentials, so that cached keys go only to a request with
        // the credentials that fetched them.
        let credentials = fingerprint(&*access)?;
        let start = |account: &Account| {
            let id = credentials.clone() + &fingerprint(account)?;
            self.jobs
                .get_or_start(id, &lane, self.fetch(access.clone(), account.clone()))
                .map_err(|TooMany| {
                    Notice::new(
                        Reason::WaitingForKdc,
                        "waiting for the keytab-maker, which has too many principals in hand",
                    )
                })
        };
        let mut progress = accounts.iter().map(start).collect::<Result<Vec<_>, _>>()?;
        let all_ended = join_all(
            progress
                .iter_mut()
                .map(async |it| drop(it.wait_for(Option::is_some).await)),
        );
        let _ = timeout(RESULT_WAIT, all_ended).await;
        let outcomes: Vec<_> = progress
            .iter()
            .map(|progress| progress.borrow().clone())
            .collect();
        let is_complete = outcomes.iter().all(Option::is_some);
        let keytab = outcomes
            .into_iter()
            .flatten()
            .collect::<Result<Keytab, _>>()?;
        let waiting = || {
            Notice::new(
                Reason::WaitingForKdc,
                format_args!("waiting for keys from realm {}", access.realm),
            )
        };
        is_complete.then_some(keytab).ok_or_else(waiting)
    }

    fn fetch(
        &self,
        access: Arc<Access>,
        account: Account,
    ) -> impl Future<Output = Result<Keytab, Notice>> + use<> {
        let (call_timeout, outcomes) = (self.call_timeout, self.outcomes.clone());
        async move {
            let principal = &account.principal;
            let fetched = keys(&access, &account, call_timeout).await;
            outcomes
                .get_or_create(&[(
                    "outcome",
                    if fetched.is_ok() { "fetched" } else { "failed" },
                )])
                .inc();
            fetched.map_err(|cause| {
                tracing::warn!(%principal, %cause, "cannot get keys");
                Notice::new(
                    Reason::KerberosFailed,
                    format_args!("cannot get the keys of {principal}: {cause}"),
                )
            })
        }
    }
}

fn fingerprint(part: &impl Serialize) -> Result<String, Notice> {
    let json =
        serde_json::to_vec(part).map_err(|error| Notice::new(Reason::KeyrailUnavailable, error))?;
    Ok(hex::encode(digest(&SHA256, &Zeroizing::new(json))))
}

async fn keys(
    access: &Access,
    account: &Account,
    call_timeout: Duration,
) -> Result<Keytab, Failure> {
    let tools = Tools::new(access, call_timeout)?;
    match &access.database {
        Database::Mit { kadmin } => kadmin::keys(&tools, kadmin, &account.principal).await,
        Database::ActiveDirectory { directory, trust } => {
            directory::keys(&tools, directory, trust, account).await
        }
    }
}
