//! The decisions of a mount, apart from its I/O.

use keyrail_volume::options::{Format, Options, Renewal, RenewalMode};

use crate::{driver::Mounted, volumes::VolumeState};

/// What a Pod that is being deleted gets when the issuer has not given it a throwaway certificate
/// in time.
#[derive(Debug, PartialEq, Eq)]
pub enum Fallback {
    SelfSigned(Option<RenewalMode>),
    /// A final error. A certificate cannot stand in for a keytab or a copied Secret.
    Nothing,
}

pub fn fallback(options: &Options, is_inline: bool, class_gives_files: bool) -> Fallback {
    if class_gives_files || options.output.format == Some(Format::Kerberos) {
        return Fallback::Nothing;
    }
    Fallback::SelfSigned(options.renewal_mode(None, is_inline))
}

/// How the files are laid out and renewed. That cannot change under the readers of a volume in use.
pub fn renewal(state: VolumeState, recorded: Option<Renewal>, issued: Renewal) -> Renewal {
    recorded
        .filter(|_| state == VolumeState::Damaged)
        .unwrap_or(issued)
}

/// Whether a missing directory means only that the Pod has gone. For a live Pod, `--kubelet-dir` is
/// wrong.
///
/// The kubelet does not wait for a first call to end before it removes a deleted Pod's directory.
pub fn may_lack_directory(mounted: Mounted) -> bool {
    matches!(mounted, Mounted::Throwaway | Mounted::SelfSigned)
}

#[cfg(test)]
mod tests {
    use keyrail_volume::keys;

    use super::*;

    #[test]
    fn a_deleting_pod_gets_a_self_signed_certificate_only_in_place_of_a_certificate() {
        for (option, is_inline, class_gives_files, expected) in [
            (
                (keys::FORMAT, "tls-pem"),
                true,
                false,
                Fallback::SelfSigned(Some(RenewalMode::Auto)),
            ),
            (
                (keys::FORMAT, "tls-pkcs12"),
                false,
                false,
                Fallback::SelfSigned(None),
            ),
            (
                (keys::RENEWAL, "restart"),
                true,
                false,
                Fallback::SelfSigned(Some(RenewalMode::Restart)),
            ),
            ((keys::FORMAT, "kerberos"), true, false, Fallback::Nothing),
            ((keys::FORMAT, "tls-pem"), true, true, Fallback::Nothing),
        ] {
            let options =
                Options::parse(&[(keys::CLASS, "tls"), option].into_iter().collect()).unwrap();
            assert_eq!(
                fallback(&options, is_inline, class_gives_files),
                expected,
                "{option:?}"
            );
        }
    }

    #[test]
    fn only_a_volume_in_use_keeps_its_layout_against_its_class() {
        for (state, recorded, expected) in [
            (
                VolumeState::Damaged,
                Some(Renewal::Restart),
                Renewal::Restart,
            ),
            (VolumeState::Damaged, None, Renewal::InPlace),
            (
                VolumeState::Unrecorded,
                Some(Renewal::Restart),
                Renewal::InPlace,
            ),
            (
                VolumeState::Absent,
                Some(Renewal::Restart),
                Renewal::InPlace,
            ),
        ] {
            assert_eq!(
                renewal(state, recorded, Renewal::InPlace),
                expected,
                "{state:?}"
            );
        }
    }

    #[test]
    fn a_live_pods_missing_directory_is_reported() {
        assert_eq!(
            [Mounted::Issued, Mounted::Throwaway, Mounted::SelfSigned].map(may_lack_directory),
            [false, true, true]
        );
    }
}
