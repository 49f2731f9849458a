//! The keys of volume options, as written in `volumeAttributes` or in a claim's annotations.

mod suggestion;

pub use self::suggestion::{
    is_meant_for_us, is_slip_for, meant_by, missed_safety_option, misspelling, resembles_option,
    shown,
};

/// The SecretClass that supplies the volume. The only required option.
pub const CLASS: &str = "secrets.stackable.tech/class";
/// Whose names the volume asks for: a list of [`Scope`](crate::scope::Scope)s.
pub const SCOPE: &str = "secrets.stackable.tech/scope";
/// The [`Format`](crate::options::Format) of the files.
pub const FORMAT: &str = "secrets.stackable.tech/format";
/// `public-private`, or `public` for only the file that anyone may read.
pub const PARTS: &str = "secrets.stackable.tech/provision-parts";
/// Another name for `tls.crt`.
pub const CERT_NAME: &str = "secrets.stackable.tech/format.tls-pem.cert-name";
/// Another name for `tls.key`.
pub const KEY_NAME: &str = "secrets.stackable.tech/format.tls-pem.key-name";
/// Another name for `ca.crt`.
pub const CA_NAME: &str = "secrets.stackable.tech/format.tls-pem.ca-name";
/// How long an autoTls certificate is to last.
pub const LIFETIME: &str = "secrets.stackable.tech/backend.autotls.cert.lifetime";
/// How long before its certificate expires the Pod is restarted.
pub const RESTART_BUFFER: &str = "secrets.stackable.tech/backend.autotls.cert.restart-buffer";
/// The largest share of the lifetime to cut off at random.
pub const JITTER: &str = "secrets.stackable.tech/backend.autotls.cert.jitter-factor";
/// Whether to add the Pod's DNS name to the certificate's subject, as `DC` attributes.
pub const DOMAIN_COMPONENTS: &str =
    "secrets.stackable.tech/backend.autotls.cert.domain-components-in-subject-dn";
/// Another name for `keystore.p12`.
pub const KEYSTORE_NAME: &str = "secrets.stackable.tech/format.tls-pkcs12.keystore-name";
/// Another name for `truststore.p12`.
pub const TRUSTSTORE_NAME: &str = "secrets.stackable.tech/format.tls-pkcs12.truststore-name";
/// The password of the PKCS#12 stores, in plain text.
pub const PASSWORD: &str = "secrets.stackable.tech/format.compatibility.tls-pkcs12.password";
/// How long a certificate from cert-manager is to last.
pub const CERT_MANAGER_LIFETIME: &str = "secrets.stackable.tech/backend.cert-manager.cert.lifetime";
/// The service parts of a keytab's principals, such as `HTTP`.
pub const KERBEROS_SERVICES: &str = "secrets.stackable.tech/kerberos.service.names";
/// The Secret that holds the password of the PKCS#12 stores, as `<name>` or `<name>/<key>`.
pub const PASSWORD_SECRET: &str = "keyrail.dev/pkcs12-password-secret";
/// The mode, in octal, of the file that holds the key.
pub const KEY_MODE: &str = "keyrail.dev/key-mode";
/// The owner of the file that holds the key, as `<user id>` or `<user id>:<group id>`.
pub const KEY_OWNER: &str = "keyrail.dev/key-owner";
/// DNS names beyond those of the scopes, which the class's policy must allow.
pub const DNS_NAMES: &str = "keyrail.dev/dns-names";
/// Whether to add the Pod's SPIFFE ID to the certificate.
pub const SPIFFE: &str = "keyrail.dev/spiffe";
/// How the content is kept current: a [`Renewal`](crate::options::Renewal).
pub const RENEWAL: &str = "keyrail.dev/renewal";
/// What the certificate's subject says: a [`Subject`](crate::options::Subject).
pub const SUBJECT: &str = "keyrail.dev/subject";
/// Whether to add the short forms of the scopes' Service names.
pub const SHORT_NAMES: &str = "keyrail.dev/short-names";
/// The name of a further PEM file, with both the certificate's chain and its key.
pub const COMBINED_NAME: &str = "keyrail.dev/combined-name";
/// The [`Signal`](crate::options::Signal) that tells containers of new files.
pub const RELOAD_SIGNAL: &str = "keyrail.dev/reload-signal";
/// The containers that get that signal, in place of those that mount the volume.
pub const RELOAD_CONTAINER: &str = "keyrail.dev/reload-container";
/// The name of the volume's claim. Set on a PersistentVolume by the provisioner, never by users.
pub const CLAIM_NAME: &str = "secrets.stackable.tech/internal.pvc.name";

pub(crate) const KNOWN: [&str; 28] = [
    CLASS,
    SCOPE,
    FORMAT,
    PARTS,
    CERT_NAME,
    KEY_NAME,
    CA_NAME,
    LIFETIME,
    RESTART_BUFFER,
    JITTER,
    DOMAIN_COMPONENTS,
    RENEWAL,
    CLAIM_NAME,
    KEYSTORE_NAME,
    TRUSTSTORE_NAME,
    PASSWORD,
    CERT_MANAGER_LIFETIME,
    KERBEROS_SERVICES,
    PASSWORD_SECRET,
    KEY_MODE,
    KEY_OWNER,
    DNS_NAMES,
    SPIFFE,
    SUBJECT,
    SHORT_NAMES,
    COMBINED_NAME,
    RELOAD_SIGNAL,
    RELOAD_CONTAINER,
];
