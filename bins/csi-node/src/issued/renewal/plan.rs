//! What a renewal may do to a Pod's files.

use std::collections::HashSet;

use keyrail_volume::{FileRole, Notice, Reason, file_name::FileName, options::Format};

/// Refuses a renewal that would take a file from a running Pod, which means that its class has
/// another backend now.
///
/// The exception is a copy of a Secret: a key that is taken out of the Secret leaves the copies
/// too. `may_be_copy` says that the old content had no renewal time, and that the new one is
/// finished files.
pub fn check_no_file_goes(
    old: &[&FileName],
    new: &HashSet<&FileName>,
    may_be_copy: bool,
) -> Result<(), Notice> {
    let usual = |format: Format, role| format.file_name(role).map(FileName::known);
    // Only its name tells a keytab from a copy.
    let is_copy = may_be_copy
        && usual(Format::Kerberos, FileRole::Key)
            .is_none_or(|keytab| old.contains(&&keytab) == new.contains(&keytab));
    // cert-manager leaves `ca.crt` out for an issuer that gives no CA.
    let optional = usual(Format::TlsPem, FileRole::Public);
    match old
        .iter()
        .find(|name| !is_copy && !new.contains(*name) && Some(**name) != optional.as_ref())
    {
        None => Ok(()),
        Some(name) => Err(Notice::new(
            Reason::BackendChanged,
            format_args!(
                "its class no longer gives {name}: restore the class's backend, or restart the Pod"
            ),
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_pod_loses_a_file_only_with_the_secret_that_it_is_a_copy_of() {
        let names = |text: &'static str| Vec::from_iter(text.split(' ').map(FileName::known));
        for (old, new, may_be_copy, is_allowed) in [
            (
                "ca.crt tls.crt tls.key",
                "ca.crt tls.crt tls.key",
                false,
                true,
            ),
            ("ca.crt tls.crt tls.key", "tls.crt tls.key", false, true),
            ("ca.crt tls.crt tls.key", "password", false, false),
            ("user password", "password", true, true),
            ("krb5.conf keytab", "password", true, false),
            ("password", "krb5.conf keytab", true, false),
        ] {
            let (old, new) = (names(old), names(new));
            let checked =
                check_no_file_goes(&Vec::from_iter(&old), &new.iter().collect(), may_be_copy);
            assert_eq!(checked.is_ok(), is_allowed, "{old:?} to {new:?}");
        }
    }
}
