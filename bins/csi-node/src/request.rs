//! A NodePublishVolume call, parsed.

use std::collections::HashMap;

use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_csi::{NodePublishVolumeRequest, volume_capability::AccessType};
use keyrail_node::kubelet::{KubeletDir, Target};
use keyrail_volume::{ObjectName, PodId, keys, options::RawOptions};

use crate::{
    failure::Failure,
    volumes::{Mount, Record},
};

/// It holds tokens and the Pod's `nodePublishSecretRef`, so it must never be printed.
pub struct Request {
    pub volume_id: String,
    pub target: Target,
    pub pod: PodId,
    /// The Pod's `fsGroup`.
    pub group: Option<u32>,
    pub is_read_only: bool,
    pub attributes: HashMap<String, String>,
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
    pub fn parse(call: NodePublishVolumeRequest, kubelet: &KubeletDir) -> Result<Self, Failure> {
        if call.volume_id.is_empty() || call.target_path.is_empty() {
            return Err(Failure::BadRequest(
                "the call needs a volume id and a target path",
            ));
        }
        let pod = keyrail_node::call::pod(&call);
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

    /// A record for the volume, which has no files yet.
    pub fn record(&self, volume: &ObjectName) -> Record {
        let mount = Mount {
            target: self.target.clone(),
            volume_id: self.volume_id.clone(),
            group: self.group,
        };
        Record::new(&mount, &self.pod, volume)
    }

    pub fn volume_in<'a>(&self, pod: &'a PodFacts) -> Result<&'a PodVolume, Failure> {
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
        pod.volumes
            .iter()
            .find(is_meant)
            .ok_or(Failure::BadRequest(NOT_IN_SPEC))
    }
}

pub const NOT_IN_SPEC: &str = "the volume is not in the Pod's own spec: ask for it under volumes[].ephemeral or volumes[].csi, \
     with the option secrets.stackable.tech/class";
