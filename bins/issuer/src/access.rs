//! The namespaces whose Secrets the issuer may use. RBAC enforces that. This keeps the issuer from
//! asking for more, and says why a Secret is out of reach.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{FutureExt, future::select_all};
use k8s_openapi::api::core::v1::Secret;
use keyrail_kube::{Changes, Key, Mirror, Quota};
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, Client, runtime::watcher};

/// `None` stands for all.
#[derive(Clone)]
pub struct SecretAccess(Option<Arc<BTreeSet<String>>>);

/// Names with commas or white space between them.
#[derive(Clone, Debug, PartialEq)]
pub struct Namespaces(Vec<ObjectName>);

impl std::str::FromStr for Namespaces {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = text.split(|c: char| c == ',' || c.is_whitespace());
        let parse = |name| ObjectName::typed(name).map_err(|fix| format!("{name:?}: {fix}"));
        let names = names.filter(|name| !name.is_empty()).map(parse);
        names.collect::<Result<_, _>>().map(Self)
    }
}

impl SecretAccess {
    /// Keyrail's own namespace is always among them, for the bus's credentials.
    pub fn new(listed: Option<&Namespaces>, own: &str) -> Self {
        Self(listed.map(|Namespaces(listed)| {
            let names = listed.iter().map(ObjectName::as_str).chain([own]);
            Arc::new(names.map(str::to_owned).collect())
        }))
    }

    pub fn is_confined(&self) -> bool {
        self.0.is_some()
    }

    pub fn check(&self, namespace: &str) -> Result<(), Notice> {
        match &self.0 {
            Some(listed) if !listed.contains(namespace) => Err(out_of_reach(namespace)),
            _ => Ok(()),
        }
    }

    pub fn watch<V: Send + Sync + 'static>(
        &self,
        name: &str,
        client: &Client,
        config: &watcher::Config,
        quota: Quota<V>,
        keep: fn(Secret) -> Option<V>,
    ) -> Secrets<V> {
        let start = |name: String, api| Mirror::with_quota(name, api, config.clone(), quota, keep);
        Secrets(match &self.0 {
            None => vec![(None, start(name.to_owned(), Api::all(client.clone())))],
            Some(listed) => Vec::from_iter(listed.iter().map(|namespace| {
                let api = Api::namespaced(client.clone(), namespace);
                (
                    Some(namespace.clone()),
                    start(format!("{name} in {namespace}"), api),
                )
            })),
        })
    }
}

fn out_of_reach(namespace: &str) -> Notice {
    let fix = "have it added to the issuer's --secret-namespaces, with a RoleBinding";
    Notice::new(
        Reason::SecretsOutOfReach,
        format_args!("the issuer may not use Secrets in namespace {namespace}: {fix}"),
    )
}

/// One watch of all namespaces, or one for each that is listed.
pub struct Secrets<V>(Vec<(Option<String>, Mirror<V>)>);

impl<V: Send + Sync + 'static> Secrets<V> {
    pub fn of(&self, namespace: &str) -> Result<&Mirror<V>, Notice> {
        let covers =
            |(only, _): &&(Option<String>, _)| only.as_ref().is_none_or(|it| it == namespace);
        let found = self.0.iter().find(covers);
        found
            .map(|(_, mirror)| mirror)
            .ok_or_else(|| out_of_reach(namespace))
    }

    pub fn mirrors(&self) -> impl Iterator<Item = &Mirror<V>> {
        self.0.iter().map(|(_, mirror)| mirror)
    }

    pub fn get(&self, key: &Key) -> Option<Arc<V>> {
        self.of(&key.namespace).ok()?.get(key)
    }

    pub fn select(&self, is_wanted: impl Fn(&Key, &V) -> bool) -> Vec<(Key, Arc<V>)> {
        self.mirrors()
            .flat_map(|it| it.select(&is_wanted))
            .collect()
    }

    pub fn is_starting(&self) -> bool {
        self.mirrors().any(|it| it.loaded().is_starting())
    }

    /// A listed namespace that lacks its RoleBinding does not hold up the others.
    pub async fn until_loaded(&self) {
        if let [(None, all)] = &self.0[..] {
            return all.until_loaded().await;
        }
        // A failed list is no change, so there is nothing to wait on.
        while self.is_starting() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }

    pub fn changes(&self) -> SecretChanges {
        SecretChanges(self.mirrors().map(Mirror::changes).collect())
    }
}

/// [`Changes`] of several mirrors.
pub struct SecretChanges(Vec<Changes>);

impl SecretChanges {
    pub fn and(mut self, more: Changes) -> Self {
        self.0.push(more);
        self
    }

    pub async fn next(&mut self) -> Option<Key> {
        select_all(self.0.iter_mut().map(|it| it.next().boxed()))
            .await
            .0
    }

    pub async fn any(&mut self) {
        select_all(self.0.iter_mut().map(|it| it.any().boxed())).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_listed_namespaces_and_its_own_are_in_reach() {
        for (flag, expected) in [
            (None, [true, true, true]),
            (Some(""), [true, false, false]),
            (Some("shop"), [true, true, false]),
            (Some(" shop, bank,\n"), [true, true, true]),
        ] {
            let listed = flag.map(|text| text.parse::<Namespaces>().unwrap());
            let access = SecretAccess::new(listed.as_ref(), "keyrail");
            let reached = ["keyrail", "shop", "bank"].map(|it| access.check(it).is_ok());
            assert_eq!(reached, expected, "{flag:?}");
        }
        assert!(
            "team-*"
                .parse::<Namespaces>()
                .unwrap_err()
                .contains("team-*")
        );
    }
}
