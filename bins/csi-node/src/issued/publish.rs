//! NodePublishVolume: a live Pod waits for all that it asked for, and a deleting one waits for
//! nothing.

mod plan;

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::{Container, PodFacts, PodVolume};
use keyrail_bus::Notifications;
use keyrail_node::{
    context::Context,
    driver::{Driver, DriverInfo, Failure, HeldCall},
    issuer::{IssueRequest, Issued, IssuerClient, NotServed},
    kubelet::Target,
};
use keyrail_runtime::clock;
use keyrail_volume::{
    DRIVER, Notice, Reason,
    options::{Options, Renewal},
};
use tokio::time::{sleep, timeout};

use self::plan::Fallback;
use super::render;
use crate::{
    driver::{Mounted, new_record},
    reload,
    volumes::{Filled, VolumeHandle, VolumeState, Volumes},
};

/// The kubelet may see a deletion later than we do. If we answered at once, it could start the
/// containers.
const KUBELET_LAG: Duration = Duration::from_millis(200);
const THROWAWAY_TIMEOUT: Duration = Duration::from_millis(600);

pub struct Publisher {
    pub context: Arc<Context>,
    pub issuer: Arc<IssuerClient>,
    pub volumes: Arc<Volumes>,
    pub sends_signals: bool,
}

#[tonic::async_trait]
impl Driver for Publisher {
    fn info(&self) -> DriverInfo {
        DriverInfo {
            name: DRIVER,
            has_topology: true,
            sets_group: true,
            declared_in: "volumes[].ephemeral or volumes[].csi, with the option secrets.stackable.tech/class",
        }
    }

    async fn publish(self: Arc<Self>, mut call: HeldCall) -> Result<(), Failure> {
        let handle = self.volumes.handle(&call.request.target);
        call.end_when(handle.unpublished());
        let outcome = self.mount(&call, &handle).await;
        call.finish(outcome.map(Mounted::metric_label))
    }

    async fn unpublish(self: Arc<Self>, target: Target) -> Result<(), Notice> {
        let removed = self.volumes.handle(&target).unpublish().await;
        removed.map_err(|error| error.notice())
    }
}

impl Publisher {
    async fn mount(&self, call: &HeldCall, handle: &VolumeHandle) -> Result<Mounted, Failure> {
        let metrics = &self.context.metrics;
        let state = handle.state().await?;
        if state == VolumeState::Complete {
            return Ok(Mounted::Kept);
        }

        let pod = metrics.phase("pod", call.hold(call.find_pod())).await?;
        let volume = call
            .request
            .volume_in(&pod)
            .ok_or_else(|| call.not_in_spec())?;
        call.set_volume_name(&volume.name);
        volume
            .misspellings()
            .chain(volume.unreadable())
            .for_each(|warning| call.warn(&warning));
        let options = match state {
            // Another driver has filled it, and its Pod is running.
            VolumeState::Unrecorded => pod.options(volume),
            _ => pod.options_to_mount(volume),
        };
        let options = options.map_err(|faults| Failure::BadOptions(faults.into()))?;
        let unavailable = reload::unavailable(self.sends_signals, options.reload.as_ref());
        options
            .warnings()
            .chain(unavailable)
            .for_each(|warning| call.warn(&warning));
        let adopt = |names| {
            handle.adopt(
                new_record(&call.request, &volume.name),
                names,
                options.output.clone(),
            )
        };
        let is_unrecorded = state == VolumeState::Unrecorded;
        if is_unrecorded
            && adopt(options.output.file_names(options.output.expected_format())).await?
        {
            return Ok(Mounted::Adopted);
        }

        let obtained = metrics.phase("content", self.obtain(call, &pod, &options));
        let (issued, mounted) = match obtained.await {
            // Its containers may be running, and what is left of their files is better than a
            // throwaway.
            Err(Failure::PodIsDeleting) if handle.has_content().await? => {
                return Ok(Mounted::Kept);
            }
            Err(Failure::PodIsDeleting) => self.throwaway(&pod, volume, &options).await?,
            obtained => (obtained?, Mounted::Issued),
        };
        let mut record = new_record(&call.request, &volume.name);
        let filling = render::files(&issued, &options, &mut record).map_err(Failure::Refused)?;
        // Some backends' file names are known only now.
        if is_unrecorded
            && adopt(filling.files.iter().map(|file| file.name.clone()).collect()).await?
        {
            return Ok(Mounted::Adopted);
        }

        let recorded = self
            .volumes
            .record(&call.request.target)
            .map(|record| record.renewal);
        record.renewal = plan::renewal(state, recorded, issued.content.renewal);
        if let Some(container) = pod.sub_path_container(&volume.name)
            && record.renewal == Renewal::InPlace
        {
            call.warn(&sub_path_warning(container));
        }
        record.waited_until = call.last_cause().map(|_| clock::now());
        issued
            .content
            .warnings
            .iter()
            .for_each(|warning| call.warn(warning));
        match metrics
            .phase("write", handle.publish(record, filling))
            .await
        {
            Ok(Filled::Done { overwritten }) => {
                overwritten
                    .iter()
                    .for_each(|name| call.warn(&render::overwritten(name)));
                Ok(mounted)
            }
            Ok(Filled::Unpublished) => Err(Failure::Unpublished),
            Err(error) if error.is_not_found() && plan::may_lack_directory(mounted) => {
                Err(Failure::PodIsGone)
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Waits for the issuer's content, in a race with the Pod's deletion.
    async fn obtain(
        &self,
        call: &HeldCall,
        pod: &PodFacts,
        options: &Options,
    ) -> Result<Issued, Failure> {
        if pod.is_deleting {
            return Err(Failure::PodIsDeleting);
        }
        let mut request = IssueRequest::new(&pod.id, call.volume_name(), options);
        call.hold_while_pod_lives(self.ask_until_served(call, &mut request))
            .await
    }

    async fn ask_until_served(
        &self,
        call: &HeldCall,
        request: &mut IssueRequest<'_>,
    ) -> Result<Issued, Failure> {
        let mut listeners = None;
        loop {
            // Subscribe before asking, so that no notification falls between the answer and the
            // wait.
            if listeners.is_none() {
                listeners = self.issuer.listener_changes(request).await;
            }
            match self.issuer.for_live_pod(request).await {
                Ok(issued) => return Ok(issued),
                Err(NotServed::PodIsDeleting) => return Err(Failure::PodIsDeleting),
                Err(NotServed::Refused(cause)) => return Err(Failure::Refused(cause)),
                Err(NotServed::Waiting(cause)) => call.wait_for(cause),
            }
            let _ = timeout(
                request.retries.pause(),
                Notifications::next_of(&mut listeners),
            )
            .await;
        }
    }

    async fn throwaway(
        &self,
        pod: &PodFacts,
        volume: &PodVolume,
        options: &Options,
    ) -> Result<(Issued, Mounted), Failure> {
        let mut request = IssueRequest::new(&pod.id, &volume.name, options);
        let asking = timeout(
            THROWAWAY_TIMEOUT,
            self.issuer.for_deleting_pod(&mut request),
        );
        if let (Ok(Ok(issued)), ()) = tokio::join!(asking, sleep(KUBELET_LAG)) {
            return Ok((issued, Mounted::Throwaway));
        }
        match plan::fallback(
            options,
            volume.is_inline,
            self.issuer.gives_files(&options.class),
        ) {
            Fallback::SelfSigned(mode) => match render::self_signed(options, mode, clock::now()) {
                Ok(issued) => Ok((issued, Mounted::SelfSigned)),
                Err(error) => Err(Failure::Refused(Notice::new(Reason::KeyFailed, error))),
            },
            Fallback::Nothing => Err(Failure::PodIsDeleting),
        }
    }
}

fn sub_path_warning(container: &Container) -> Notice {
    let (name, fix) = (&container.name, "mount the whole volume");
    Notice::new(
        Reason::SubPathMount,
        format_args!(
            "container {name} mounts it by subPath and will never see new files, so the Pod must be restarted for each new certificate: {fix}"
        ),
    )
}
