//! The SecretProviderClasses that a process's own Pods use. Of the others it knows only that they
//! exist.

use std::sync::Arc;

use keyrail_kube::{Changes, Key, NotLoaded, OnDemand, Quota};
use keyrail_runtime::Check;
use keyrail_volume::{Notice, ObjectName, Reason};
use kube::Client;

use super::{Class, SecretProviderClass, find_class};

type Parsed = Result<Arc<Class>, Notice>;

/// Room for about 4,000 classes of a usual size, or ten of the largest.
const QUOTA: Quota<Parsed> = Quota {
    mib_per_namespace: 16,
    weigh: |class| {
        class
            .as_ref()
            .map_or_else(|fault| fault.message.len(), |class| class.weight())
    },
};

/// A cache of parsed SecretProviderClasses, each loaded when it is first asked for.
pub struct Classes(OnDemand<SecretProviderClass, Parsed>);

impl Classes {
    /// Starts watching the classes in the background.
    pub fn start(client: Client) -> Self {
        Self(OnDemand::start(
            "SecretProviderClasses",
            client,
            QUOTA,
            |class| Class::parse(&class),
        ))
    }

    /// The class, loaded if need be. The error says if it is missing, invalid or cannot be loaded.
    pub async fn get(
        &self,
        namespace: &ObjectName,
        name: &ObjectName,
    ) -> Result<Arc<Class>, Notice> {
        find_class(name, self.load(namespace, name).await?.as_deref())
    }

    /// The class, if it is in memory already.
    pub fn peek(&self, namespace: &ObjectName, name: &ObjectName) -> Option<Arc<Class>> {
        self.0
            .peek(&Key::new(namespace, name))?
            .as_ref()
            .clone()
            .ok()
    }

    /// Changes whenever the class does. `None` if it does not exist. Nothing is loaded for this.
    pub fn version(&self, key: &Key) -> Option<Arc<String>> {
        self.0.version(key)
    }

    /// Whether the class exists, can be used, and syncs this Secret.
    pub async fn lists(
        &self,
        namespace: &ObjectName,
        class: &ObjectName,
        secret: &ObjectName,
    ) -> Result<bool, Notice> {
        let class = self.load(namespace, class).await?;
        Ok(class.is_some_and(|class| {
            class
                .as_ref()
                .as_ref()
                .is_ok_and(|class| class.secret(secret).is_some())
        }))
    }

    async fn load(
        &self,
        namespace: &ObjectName,
        name: &ObjectName,
    ) -> Result<Option<Arc<Parsed>>, Notice> {
        if let Some(cause) = self.loaded().cause() {
            return Err(Notice::new(
                Reason::KeyrailUnavailable,
                format_args!("the classes have not been listed yet: {cause}"),
            ));
        }
        self.0
            .get(&Key::new(namespace, name))
            .await
            .map_err(|cause| {
                let reason = if let NotLoaded::Omitted(omission) = cause {
                    omission.reason()
                } else {
                    Reason::KeyrailUnavailable
                };
                Notice::new(
                    reason,
                    format_args!("SecretProviderClass {name} is not loaded, because {cause}"),
                )
            })
    }

    /// The readiness check that passes once the classes have been listed.
    pub fn loaded(&self) -> &Check {
        self.0.loaded()
    }

    /// Waits until the classes have been listed.
    pub async fn until_loaded(&self) {
        self.0.until_loaded().await;
    }

    /// A subscription to changes of the classes.
    pub fn changes(&self) -> Changes {
        self.0.changes()
    }
}
