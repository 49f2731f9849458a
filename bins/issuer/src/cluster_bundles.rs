//! What the classes' ClusterTrustBundles hold. Every replica needs to know, since a CA that cannot be
//! written to one must not sign.

use std::{collections::HashMap, sync::Arc};

use keyrail_api::pod_certificate::{bundle_name, class_of};
use keyrail_kube::{Key, Mirror};
use keyrail_volume::ObjectName;
use kube::{
    Api, ResourceExt,
    core::{ApiResource, NotUsed, Object},
    runtime::watcher,
};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::watch;

use crate::context::Context;

/// It is the same in every version.
pub type Bundle = Object<Spec, NotUsed>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    signer_name: String,
    trust_bundle: String,
}

/// A watch in one version of the API.
pub struct Watched {
    pub resource: ApiResource,
    /// Each bundle's class and PEM.
    pub mirror: Mirror<(ObjectName, String)>,
}

#[derive(Default)]
pub struct ClusterBundles {
    /// `None` while the cluster serves none.
    pub watched: watch::Sender<Option<Arc<Watched>>>,
    /// On the Lease holder, why the API server refuses a class's bundle.
    pub refusals: Mutex<HashMap<ObjectName, String>>,
}

impl ClusterBundles {
    /// The PEM that the class's bundle has, if there is one.
    pub fn stored(&self, class: &ObjectName) -> Option<String> {
        let watched = self.watched.borrow().clone()?;
        let stored = watched.mirror.get(&Key::global(bundle_name(class)))?;
        Some(stored.1.clone())
    }
}

pub async fn follow(context: &Context) {
    let watched = &context.backends.auto_tls.cluster_bundles.watched;
    // An administrator may add bundles of other names to our signers.
    let ours = |bundle: Bundle| {
        let class = class_of(&bundle.spec.signer_name)?;
        (bundle.name_any() == bundle_name(&class)).then_some((class, bundle.spec.trust_bundle))
    };
    let work = async |resource: &ApiResource| {
        let api = Api::all_with(context.client.clone(), resource);
        let mirror = Mirror::start("ClusterTrustBundles", api, watcher::Config::default(), ours);
        let (resource, mut changes) = (resource.clone(), mirror.changes());
        watched.send_replace(Some(Arc::new(Watched { resource, mirror })));
        let _until_not_served = Unset(watched);
        loop {
            changes.any().await;
            context.inputs_changed.raise();
        }
    };
    context
        .certificates_api
        .while_served(|served| served.bundles, work)
        .await;
}

struct Unset<'a>(&'a watch::Sender<Option<Arc<Watched>>>);

impl Drop for Unset<'_> {
    fn drop(&mut self) {
        self.0.send_replace(None);
    }
}
