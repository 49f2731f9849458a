//! NodePublishVolume: a live Pod waits for all that it asked for, and a deleting one waits for
//! nothing.

mod plan;

use std::{sync::Arc, time::Duration};

use keyrail_api::pod::{PodFacts, PodVolume};
use keyrail_bus::Notifications;
use keyrail_messages::issue::Body;
use keyrail_node::issuer::{IssueRequest, Issued, IssuerClient, NotServed};
use keyrail_runtime::clock;
use keyrail_volume::{DRIVER, Notice, options::Options};
use tokio::time::{sleep, timeout};

use self::plan::Fallback;
use super::{render, sub_path};
use crate::{
    call::{HeldCall, Mounted},
    context::Context,
    driver::Driver,
    failure::Failure,
    reload,
    request::NOT_IN_SPEC,
    volumes::{Filled, VolumeState, Volumes},
};

/// The kubelet may see a deletion later than we do. If we answered at once, it could start the
/// containers.
const KUBELET_LAG: Duration = Duration::from_millis(200);
const THROWAWAY_TIMEOUT: Duration = Duration::from_millis(600);

pub struct Publisher {
    pub context: Arc<Context>,
    pub issuer: Arc<IssuerClient>,
    pub volumes: Arc<Volumes>,
}

enum Obtained {
    Issued(Box<Issued>),
    PodIsDeleting,
}

#[tonic::async_trait]
impl Driver for Publisher {
    fn name(&self) -> &'static str {
        DRIVER
    }

    fn volumes(&self) -> &Arc<Volumes> {
        &self.volumes
    }

    async fn publish(self: Arc<Self>, call: HeldCall) -> Result<(), Failure> {
        let outcome = self.mount(&call).await;
        call.finish(outcome)
    }
}

impl Publisher {
    async fn mount(&self, call: &HeldCall) -> Result<Mounted, Failure> {
        let metrics = &self.context.metrics;
        let state = call.volume.state().await?;
        if state == VolumeState::Complete {
            return Ok(Mounted::Kept);
        }

        let pod = metrics
            .phase("pod", call.hold(call.find_pod(NOT_IN_SPEC)))
            .await?;
        let volume = call.request.volume_in(&pod)?;
        call.set_volume_name(&volume.name);
        volume
            .misspellings()
            .chain(unreadable_warning(volume))
            .for_each(|warning| call.warn(&warning));
        let options = match state {
            // Another driver has filled it, and its Pod is running.
            VolumeState::Unrecorded => pod.options(volume),
            _ => pod.options_to_mount(volume),
        };
        let options = options.map_err(|faults| Failure::BadOptions(faults.into()))?;
        let unavailable = reload::unavailable(&self.context, options.reload.as_ref());
        options
            .warnings()
            .chain(unavailable)
            .for_each(|warning| call.warn(&warning));
        let adopt = |names| {
            call.volume.adopt(
                call.request.record(&volume.name),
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

        let obtained = metrics
            .phase("content", call.hold(self.obtain(call, &pod, &options)))
            .await?;
        let (issued, mounted) = match obtained {
            Obtained::Issued(issued) => (*issued, Mounted::Issued),
            // Its containers may be running, and what is left of their files is better than a
            // throwaway.
            Obtained::PodIsDeleting if call.volume.has_content().await? => {
                return Ok(Mounted::Kept);
            }
            Obtained::PodIsDeleting => self.throwaway(&pod, volume, &options).await?,
        };
        let mut record = call.request.record(&volume.name);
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
        if let Some(container) = sub_path::container(&record, &pod) {
            call.warn(&sub_path::warning(container));
            if matches!(issued.content.body, Body::Certificate { .. }) {
                record.times.restart_at = sub_path::first_restart(&record.times);
            }
        }
        record.waited_until = call.last_cause().map(|_| clock::now());
        issued
            .content
            .warnings
            .iter()
            .for_each(|warning| call.warn(warning));
        match metrics
            .phase("write", call.volume.publish(record, filling))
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
    ) -> Result<Obtained, Failure> {
        if pod.is_deleting {
            return Ok(Obtained::PodIsDeleting);
        }
        let pods = &self.context.pods;
        let mut request = IssueRequest::new(&pod.id, call.volume_name(), options);
        loop {
            let changes = pods.changes();
            if call.find_pod(NOT_IN_SPEC).await?.is_deleting {
                return Ok(Obtained::PodIsDeleting);
            }
            tokio::select! {
                obtained = self.ask_until_served(call, &mut request) => return obtained,
                () = pods.until_departure(&pod.id, changes) => {}
            }
        }
    }

    async fn ask_until_served(
        &self,
        call: &HeldCall,
        request: &mut IssueRequest<'_>,
    ) -> Result<Obtained, Failure> {
        let mut listeners = None;
        loop {
            // Subscribe before asking, so that no notification falls between the answer and the
            // wait.
            if listeners.is_none() {
                listeners = self.issuer.listener_changes(request).await;
            }
            match self.issuer.for_live_pod(request).await {
                Ok(issued) => return Ok(Obtained::Issued(Box::new(issued))),
                Err(NotServed::PodIsDeleting) => return Ok(Obtained::PodIsDeleting),
                Err(NotServed::Refused(cause)) => return Err(Failure::Refused(cause)),
                Err(NotServed::Waiting(cause)) => call.wait_for(cause),
            }
            let _ = timeout(
                request.backoff.pause(),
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
            Fallback::SelfSigned(renewal) => {
                match render::self_signed(options, renewal, clock::now()) {
                    Ok(issued) => Ok((issued, Mounted::SelfSigned)),
                    Err(error) => Err(Failure::Refused(Notice::new("KeyFailed", error))),
                }
            }
            Fallback::Nothing => Err(Failure::PodIsDeleting),
        }
    }
}

fn unreadable_warning(volume: &PodVolume) -> Option<Notice> {
    let container = volume.locked_out_container.as_ref()?;
    let fix = "set securityContext.fsGroup on the Pod";
    Some(Notice::new(
        "UnreadableFiles",
        format_args!("container {container} is not root, and cannot read the files: {fix}"),
    ))
}
