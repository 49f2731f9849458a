//! One fetch for a SecretSync, from its tokens to its Secret.

use std::{collections::HashMap, path::PathBuf, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use keyrail_api::secrets_store::{CLASS_ATTRIBUTE, Class, SecretSync, SyncedSecret};
use keyrail_kube::{CallError, Key, call, save};
use keyrail_provider::{Caller, Inbox, Provided, Providers, TOKENS};
use keyrail_runtime::Server;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::{Api, Client, ResourceExt};

use super::{
    SyncFlags,
    secret::{self, Content},
    tokens,
};

/// A provider that hangs keeps one of the few places from others for this long.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A Secret holds a quarter of it.
const MOST_BYTES: usize = 4 << 20;

pub struct Fetcher {
    client: Client,
    /// Keyrail's own.
    namespace: String,
    providers: Providers,
    inboxes: Inbox,
}

pub fn name(field: &str, text: &str) -> Result<ObjectName, Notice> {
    ObjectName::typed(text).map_err(|fix| {
        Notice::new(
            Reason::InvalidSpec,
            format_args!("{field} cannot be used: {fix}"),
        )
    })
}

impl Fetcher {
    pub fn new(server: &Server, client: Client, flags: SyncFlags) -> Option<Self> {
        let volume = PathBuf::from_iter([
            "pods",
            &flags.pod_uid?,
            "volumes/kubernetes.io~empty-dir/inbox",
        ]);
        Some(Self {
            client,
            namespace: server.namespace.clone(),
            providers: Providers {
                node: flags.sync_node?,
                directories: flags.provider_dirs,
                timeout: TIMEOUT,
                most_bytes: MOST_BYTES,
            },
            inboxes: Inbox {
                path: flags.inbox_dir,
                on_node: flags.kubelet_dir.join(volume),
            },
        })
    }

    /// Returns what the Secret now holds, and whether it had to be written.
    pub async fn sync(
        &self,
        key: &Key,
        sync: &SecretSync,
        class: &Class,
    ) -> Result<(Content, bool), Notice> {
        let wanted = SyncedSecret::of(sync, &class.shape);
        let wanted = wanted.map_err(|fault| {
            Notice::new(Reason::InvalidSpec, format_args!("secretObject: {fault}"))
        })?;
        let account = name("serviceAccountName", &sync.spec.service_account_name)?;
        let secrets = Api::<Secret>::namespaced(self.client.clone(), &key.namespace);
        let failed = |error: CallError| {
            Notice::new(
                Reason::WriteFailed,
                format_args!("Secret {} cannot be written: {error}", key.name),
            )
        };
        let (tokens, stored) = tokio::join!(
            tokens::request(
                &self.client,
                &self.namespace,
                &key.namespace,
                &account,
                class
            ),
            call(secrets.get_opt(&key.name)),
        );
        // The tokens come first, since they are the namespace's consent to all else.
        let (tokens, stored) = (tokens?, stored.map_err(failed)?);
        stored
            .iter()
            .try_for_each(|it| secret::check_ours(it, &wanted))?;
        let files = self.files(key, sync, class, &account, tokens).await?;
        let secret = secret::desired(stored.as_ref(), sync, &wanted, &class.shape, &files)?;
        if stored.as_ref() == Some(&secret) {
            return Ok((Content::of(&secret), false));
        }
        // An admission webhook may have changed it.
        Ok((
            Content::of(&save(&secrets, &secret).await.map_err(failed)?),
            true,
        ))
    }

    async fn files(
        &self,
        key: &Key,
        sync: &SecretSync,
        class: &Class,
        account: &ObjectName,
        tokens: String,
    ) -> Result<Provided, Notice> {
        // All that a kubelet would set, so that no parameter of the class can stand in for one.
        let attributes = [
            ("csi.storage.k8s.io/pod.namespace", key.namespace.clone()),
            ("csi.storage.k8s.io/pod.name", key.name.clone()),
            ("csi.storage.k8s.io/pod.uid", sync.uid().unwrap_or_default()),
            (
                "csi.storage.k8s.io/serviceAccount.name",
                account.to_string(),
            ),
            ("csi.storage.k8s.io/ephemeral", "true".to_owned()),
            (CLASS_ATTRIBUTE, class.name.clone()),
            (TOKENS, tokens),
        ];
        let caller = Caller {
            attributes: &attributes
                .map(|(key, value)| (key.to_owned(), value))
                .into(),
            secrets: &HashMap::new(),
        };
        let folder = tempfile::tempdir_in(&self.inboxes.path).map_err(|error| {
            Notice::new(
                Reason::WriteFailed,
                format_args!("store-sync cannot use its volume `inbox`: {error}"),
            )
        })?;
        let inbox = Inbox {
            path: folder.path().to_owned(),
            on_node: self
                .inboxes
                .on_node
                .join(folder.path().file_name().unwrap_or_default()),
        };
        Ok(self
            .providers
            .fetch(class, &caller, async { Ok(inbox) })
            .await?
            .files)
    }
}
