//! The catalogue of reasons in Events and conditions, with what each means for a volume.
//!
//! Servers pick a reason from here, and `kubectl keyrail explain` reads its effect from here.

use std::fmt;

/// What a reason means for the volume that it is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// It is not mounted until someone fixes that step.
    Blocks(Step),
    /// It is not mounted yet, and that step only needs time.
    Delays(Step),
    /// It is mounted, and its program holds or soon will hold something that does not work.
    Trouble,
    /// It works, though perhaps not as was meant.
    Advice,
    /// Nothing: it is good news, or about another object.
    Status,
}

/// A part of a mount, and so the place to look for a fix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Keyrail's servers, and the node's way to them.
    Bus,
    /// The class, and the options that the volume gives it.
    Class,
    /// The Pod's listener.
    Listener,
    /// The Pod's Node.
    Node,
    /// The provider of an outside store.
    Provider,
    /// The files on the node.
    Files,
}

macro_rules! catalogue {
    ($($effect:expr => { $($(#[$doc:meta])* $name:ident,)* })*) => {
        /// Why a notice is given. Users' alerts match these names, so none may change.
        ///
        /// Those of [`Effect::Trouble`] are ordered worst first.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Reason {
            $($($(#[$doc])* $name,)*)*
        }

        impl Reason {
            const ALL: &[Self] = &[$($(Self::$name,)*)*];

            /// As Events, conditions and messages spell it.
            pub const fn name(self) -> &'static str {
                match self {
                    $($(Self::$name => stringify!($name),)*)*
                }
            }

            /// What it means for a volume.
            pub const fn effect(self) -> Effect {
                match self {
                    $($(Self::$name)|* => $effect,)*
                }
            }
        }
    };
}

catalogue! {
    Effect::Blocks(Step::Bus) => {
        /// Keyrail or the API server is at fault, and not the volume.
        KeyrailUnavailable,
        /// The API server is down, and this replica has not cached what it needs.
        ApiServerUnavailable,
        /// A node's token is not accepted.
        NodeNotAuthenticated,
    }
    Effect::Delays(Step::Bus) => {
        /// A watch has not finished its first list, so nothing is known of its objects yet.
        Starting,
        /// A namespace or node is over its rate limit.
        Throttled,
    }
    Effect::Delays(Step::Class) => {
        /// Work on a keytab has not failed, and only needs more time.
        WaitingForKdc,
    }
    Effect::Blocks(Step::Class) => {
        /// A volume's option cannot be used.
        InvalidOption,
        /// The class cannot be used, or not for this.
        InvalidClass,
        /// The class does not exist, or not every server has seen it yet.
        WaitingForClass,
        /// A class's CA Secret is missing, unreadable or retired.
        WaitingForCa,
        /// A class's CA is gone from its Secret, or a retired one has come back.
        CaLost,
        /// An object with further roots is missing or unreadable.
        WaitingForTrustRoot,
        /// A class has no key for tokens yet.
        WaitingForJwtKey,
        /// A Secret to copy, or one with a password, is missing.
        WaitingForSecret,
        /// The issuer is confined to other namespaces' Secrets.
        SecretsOutOfReach,
        /// A class's policy forbids the namespace, or a name.
        NotAllowed,
        /// The CA's name constraints forbid a name.
        NameNotPermitted,
        /// The caller may not ask for this Pod, or not in this state.
        Forbidden,
        /// The CA's key did not sign.
        SigningFailed,
        /// The KDC refused, or could not be reached.
        KerberosFailed,
        /// The cluster has no cert-manager.
        CertManagerMissing,
        /// cert-manager has not issued yet.
        WaitingForCertificate,
        /// cert-manager could not issue.
        CertificateFailed,
        /// Another's Certificate or Secret has the name that the volume needs.
        NameTaken,
        /// Vault does not answer.
        VaultUnreachable,
        /// Vault must be unsealed.
        VaultSealed,
        /// The address leads to a Vault that is not active.
        VaultStandby,
        /// Vault's role or policy does not allow the issuer's call.
        VaultForbidden,
        /// Vault answered with another error, or with something unusable.
        VaultRefused,
        /// The server does not know one of the class's name constraints.
        VaultUnsupported,
        /// The CA in Vault ends soon.
        VaultIssuerExpiring,
        /// Vault gives shorter intermediates than the class asks for.
        VaultLifetimeCapped,
        /// The cluster does not serve Pod certificates in a version that works.
        ApiNotServed,
        /// The class does not sign Pod certificates, or CertificateRequests.
        NotASigner,
        /// The kubelet's key is of a type that is not signed.
        UnsupportedKeyType,
        /// Kubernetes' word for a Pod certificate's invalid options.
        InvalidUnverifiedUserAnnotations,
        /// The class allows less than Kubernetes' shortest Pod certificate.
        LifetimeTooShort,
    }
    Effect::Blocks(Step::Listener) => {
        /// The Pod's listener has no addresses yet.
        WaitingForListener,
    }
    Effect::Blocks(Step::Node) => {
        /// The Node lists no address.
        WaitingForNode,
    }
    Effect::Blocks(Step::Provider) => {
        /// The node has no such Secrets Store provider.
        ProviderMissing,
        /// A provider answered with an error.
        ProviderFailed,
        /// A class's `extract` or `templates` do not fit what its provider gave.
        TemplateFailed,
        /// store-sync cannot get the token that a SecretSync logs in with.
        TokenRefused,
        /// A provider has not answered.
        ProviderSilent,
    }
    Effect::Blocks(Step::Files) => {
        /// A namespace has used up its share of a resource, such as a cache's memory.
        OverBudget,
        /// An object is too complex, or malformed.
        UnreadableObject,
        /// The node could not make a private key.
        KeyFailed,
        /// No files can be made from the issuer's answer.
        BadAnswer,
        /// A file or an object could not be written.
        WriteFailed,
    }
    Effect::Trouble => {
        /// The class's policy has shut out a Pod that had an SVID.
        IdentityWithdrawn,
        /// A running Pod's certificate has expired.
        CertificateExpired,
        /// A renewal is late, with no failure to show for it.
        RenewalOverdue,
        /// The volume keeps its old content.
        RenewalFailed,
        /// A program still holds old files, and its Pod should have been replaced.
        ProgramOutdated,
        /// The signal for new files could not be sent, or has had no effect.
        ReloadFailed,
        /// A rotation may end before the kubelet renews a Pod certificate.
        RestartNeeded,
    }
    Effect::Advice => {
        /// A key is misspelt, and was ignored.
        UnknownOption,
        /// A value is unlikely to do what was meant.
        SuspiciousOption,
        /// The files are there, and a container cannot open them.
        UnreadableFiles,
        /// A container never sees new files.
        SubPathMount,
        /// A renewal replaced a file that the Pod had changed.
        FileOverwritten,
        /// The class allows less than the volume asked for.
        LifetimeCut,
        /// The class allows no lifetime as short as the volume asked for.
        LifetimeRaised,
        /// The class or its CA does not allow a short name, or the Pod's address.
        NameLeftOut,
        /// The subject was too long.
        SubjectShortened,
        /// A class serves, with a CA that some clients refuse.
        CaFlawed,
        /// The CA ends soon, and certificates are cut to fit.
        CaRunningOut,
        /// A root that was supplied is not in the trust bundle.
        TrustRootSkipped,
        /// A federated trust domain's bundle cannot be used.
        BundleSkipped,
        /// A class has been unable to fetch a bundle for longer than that bundle allows.
        BundleStale,
        /// A class is to publish its bundle, and the issuers have no port for that.
        BundleNotPublished,
        /// cert-manager has not renewed in time.
        CertificateOverdue,
        /// More than one Secret has the labels.
        SeveralSecrets,
        /// The Secret that was copied is not labelled for one of the scopes.
        ScopeNotMatched,
        /// A volume that another process published is not being renewed.
        NotAdopted,
        /// The kubelet's disk is full or read-only.
        NodeDiskUnwritable,
        /// The volume asks for a signal, and the node sends none.
        ReloadUnavailable,
        /// The program does not handle its reload signal.
        ReloadIgnored,
        /// A container ended after its reload signal, and gets no other.
        ReloadKilled,
        /// Files that do not expire have changed, and the program has not read them.
        FilesChanged,
        /// The program has not read its new files, so its Pod is to be replaced.
        RestartPlanned,
        /// A restart time is older than its Pod, and so comes from a template.
        RestartIgnored,
        /// A disruption budget or an admission rule forbids the eviction.
        RestartBlocked,
        /// The restart waits for another Pod of the workload.
        RestartDelayed,
        /// A CA rotation needs the Pod restarted sooner.
        RestartHastened,
        /// Nothing evicted the Pod, so its files were renewed under it.
        RestartOverdue,
        /// A call on a Workload API socket was refused.
        CallRefused,
        /// Envoy did not accept what it was sent.
        SecretRejected,
        /// A SecretProviderClass's interval cannot be read.
        InvalidRotation,
        /// An outside store's files could not be fetched again.
        RefreshFailed,
        /// One of a class's `secretObjects` is not written.
        SecretNotSynced,
        /// A volume's Secrets or status are behind its files.
        SyncDelayed,
    }
    Effect::Status => {
        /// A volume that was in trouble is in order again.
        VolumeRecovered,
        /// A class no longer gives a file that a volume has. The Pod hears of it as `RenewalFailed`.
        BackendChanged,
        /// A class can serve volumes.
        Serving,
        /// A class is moving to another CA.
        CaChanging,
        /// A Secret holds the key of a CA that is no longer used.
        CaKeyLeft,
        /// A class has a new CA in place of one that was lost.
        CaReplaced,
        /// A class's Secret again holds a CA that had been retired.
        RetiredCaReturned,
        /// Classes that share a CA's Secret disagree about it.
        CaSecretShared,
        /// A class signs Pod certificates.
        Signing,
        /// It does so, but the cluster serves no ClusterTrustBundles.
        NoTrustBundle,
        /// A PodCertificateRequest has its certificate.
        Signed,
        /// Nobody has approved or denied a CertificateRequest.
        NotApproved,
        /// A CertificateRequest cannot be read, or asks for what no class signs.
        InvalidRequest,
        /// A class has the current bundle of each endpoint that it names.
        Fetched,
        /// A store's objects are current.
        Written,
        /// A store's spec cannot be used.
        InvalidSpec,
        /// An object to be written is another's.
        NotOwned,
        /// No namespace is to get a ClusterTrustStore's ConfigMap.
        NoNamespaces,
        /// An annotated object has no place for a CA.
        NothingToInject,
        /// A CreationGate works.
        InForce,
        /// A CreationGate's spec cannot be used.
        Invalid,
        /// A CreationGate names a kind that the cluster lacks.
        UnknownKind,
        /// A CreationGate's webhook could not be written.
        NotRegistered,
        /// The API server cannot reach cluster-gate.
        Unreachable,
    }
}

impl Reason {
    /// `None` for another program's reason, or one of a newer release.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().copied().find(|it| it.name() == name)
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_manual_explains_every_reason_that_a_volume_can_get() {
        let pages = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs")).unwrap();
        let manual: String = pages
            .map(|page| fs::read_to_string(page.unwrap().path()).unwrap())
            .collect();
        let of_volumes = Reason::ALL
            .iter()
            .filter(|it| it.effect() != Effect::Status);
        let missing = of_volumes.filter(|it| !manual.contains(&format!("`{it}`")));
        assert_eq!(Vec::from_iter(missing.copied()), []);
    }
}
