//! A NodePublishVolume call, parsed.

use std::collections::HashMap;

use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_csi::{NodePublishVolumeRequest, volume_capability::AccessType};
use keyrail_volume::{PodId, keys, options::RawOptions};

use super::Failure;
use crate::kubelet::{KubeletDir, Target};

/// A call's arguments. They have tokens and passwords among them, so they must never be printed.
pub struct Request {
    /// The kubelet's name for the volume.
    pub volume_id: String,
    /// Where the volume goes.
    pub target: Target,
    /// The Pod that it is for.
    pub pod: PodId,
    /// The Pod's `fsGroup`.
    pub group: Option<u32>,
    /// The Pod's spec says `readOnly` for it.
    pub is_read_only: bool,
    /// The volume's attributes, and what the kubelet adds to them.
    pub attributes: HashMap<String, String>,
    /// The content of the volume's `nodePublishSecretRef`.
    pub secrets: HashMap<String, String>,
    origin: Origin,
}

/// What ties the call to one of its Pod's volumes. The kubelet does not pass the volume's name.
enum Origin {
    Inline,
    Claim(String),
    /// A PersistentVolume from an early secret-operator, which does not name its claim.
    Options(RawOptions),
}

impl Request {
    pub(super) fn parse(
        call: NodePublishVolumeRequest,
        kubelet: &KubeletDir,
    ) -> Result<Self, Failure> {
        if call.volume_id.is_empty() || call.target_path.is_empty() {
            return Err(Failure::BadRequest(
                "the call needs a volume id and a target path",
            ));
        }
        let pod = pod(&call);
        let Some(AccessType::Mount(mount)) = call
            .volume_capability
            .and_then(|capability| capability.access_type)
        else {
            return Err(Failure::BadRequest(
                "a Keyrail volume holds files: ask for it with volumeMode Filesystem",
            ));
        };
        let group = Some(mount.volume_mount_group)
            .filter(|group| !group.is_empty())
            .map(|group| group.parse());
        let group = group
            .transpose()
            .map_err(|_| Failure::BadRequest("the mount group is not a group id"))?;
        let target = kubelet.target(&call.target_path)?;

        let context = &call.volume_context;
        let pod = pod.ok_or(Failure::BadRequest(
            "the call names no Pod: set podInfoOnMount in the CSIDriver",
        ))?;
        if pod.uid != target.pod {
            return Err(Failure::BadRequest(
                "the target is in the directory of another Pod than the call names",
            ));
        }
        let is_inline = context
            .get("csi.storage.k8s.io/ephemeral")
            .is_some_and(|it| it == "true");
        let origin = match context.get(keys::CLAIM_NAME) {
            _ if is_inline => Origin::Inline,
            Some(claim) => Origin::Claim(claim.clone()),
            None => Origin::Options(context.iter().collect()),
        };
        Ok(Self {
            volume_id: call.volume_id,
            target,
            pod,
            group,
            is_read_only: call.readonly,
            attributes: call.volume_context,
            secrets: call.secrets,
            origin,
        })
    }

    /// The one of the Pod's volumes of `secrets.stackable.tech` that the call is for.
    pub fn volume_in<'a>(&self, pod: &'a PodFacts) -> Option<&'a PodVolume> {
        let is_meant = |volume: &&PodVolume| match &self.origin {
            Origin::Inline => volume.is_inline && volume.name == self.target.directory,
            Origin::Claim(claim) => {
                !volume.is_inline
                    && claim
                        .strip_prefix(pod.id.name.as_str())
                        .and_then(|rest| rest.strip_prefix('-'))
                        == Some(volume.name.as_str())
            }
            Origin::Options(options) => !volume.is_inline && volume.options == *options,
        };
        pod.volumes.iter().find(is_meant)
    }
}

/// The kubelet names the Pod if the CSIDriver has `podInfoOnMount`.
fn pod(call: &NodePublishVolumeRequest) -> Option<PodId> {
    let given = |field| {
        call.volume_context
            .get(&format!("csi.storage.k8s.io/pod.{field}"))
    };
    Some(PodId {
        namespace: given("namespace")?.parse().ok()?,
        name: given("name")?.parse().ok()?,
        uid: given("uid")?.parse().ok()?,
    })
}
