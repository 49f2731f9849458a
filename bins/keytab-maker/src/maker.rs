//! Answers the issuer, from work that goes on in the background.

use std::{sync::Arc, time::Duration};

use aws_lc_rs::digest::{SHA256, digest};
use futures::future::join_all;
use keyrail_bus::{
    Bus, UNAVAILABLE,
    keytabs::{Access, Account, Database, IN_PROGRESS, MakeKeytab},
    listeners::Resolution,
};
use keyrail_kerberos::Keytab;
use keyrail_runtime::Server;
use keyrail_volume::Notice;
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

/// A quick KDC then costs no second question. It ends before the issuer would send this one again.
const BRIEF_WAIT: Duration = Duration::from_millis(150);

pub struct Maker {
    bus: Bus,
    deadline: Duration,
    jobs: Jobs<Keytab, Notice>,
    outcomes: Family<[(&'static str, &'static str); 1], Counter>,
}

impl Maker {
    pub fn new(server: &Server, bus: Bus, deadline: Duration, calls_per_realm: usize) -> Self {
        let outcomes = server.metrics.add(
            "principal_fetches",
            "Attempts to get a principal's keys, by outcome",
            Family::default(),
        );
        Self {
            bus,
            deadline,
            jobs: Jobs::new(calls_per_realm),
            outcomes,
        }
    }

    pub async fn answer(self: Arc<Self>, question: MakeKeytab) -> Resolution<Keytab> {
        self.gather(question).await.into()
    }

    pub async fn forget_old_work(&self) {
        loop {
            sleep(Duration::from_secs(1)).await;
            self.jobs.forget_old();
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
            .map_err(|error| Notice::new(UNAVAILABLE, error))?
        {
            let cause = "the keytab-maker does not know the issuer's pass; this passes once both have the current bus Secrets";
            return Err(Notice::new(UNAVAILABLE, cause));
        }
        let (lane, access) = (
            format!("{} {:?}", access.realm, access.kdcs),
            Arc::new(access),
        );
        // Keys go only to a question with the very credentials that fetched them.
        let credentials = fingerprint(&*access)?;
        let start = |account: &Account| {
            let id = credentials.clone() + &fingerprint(account)?;
            self.jobs
                .resume(id, &lane, self.fetch(access.clone(), account.clone()))
                .map_err(|TooMany| {
                    Notice::new(
                        IN_PROGRESS,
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
        let _ = timeout(BRIEF_WAIT, all_ended).await;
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
                IN_PROGRESS,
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
        let (deadline, outcomes) = (self.deadline, self.outcomes.clone());
        async move {
            let (principal, fetched) =
                (&account.principal, keys(&access, &account, deadline).await);
            outcomes
                .get_or_create(&[(
                    "outcome",
                    if fetched.is_ok() { "fetched" } else { "failed" },
                )])
                .inc();
            fetched.map_err(|cause| {
                tracing::warn!(%principal, %cause, "cannot get keys");
                Notice::new(
                    "KerberosFailed",
                    format_args!("cannot get the keys of {principal}: {cause}"),
                )
            })
        }
    }
}

fn fingerprint(part: &impl Serialize) -> Result<String, Notice> {
    let json = serde_json::to_vec(part).map_err(|error| Notice::new(UNAVAILABLE, error))?;
    Ok(hex::encode(digest(&SHA256, &Zeroizing::new(json))))
}

async fn keys(access: &Access, account: &Account, deadline: Duration) -> Result<Keytab, Failure> {
    let tools = Tools::new(access, deadline)?;
    match &access.database {
        Database::Mit { kadmin } => kadmin::keys(&tools, kadmin, &account.principal).await,
        Database::ActiveDirectory { directory, trust } => {
            directory::keys(&tools, directory, trust, account).await
        }
    }
}
