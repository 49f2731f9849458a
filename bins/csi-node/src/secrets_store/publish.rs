//! NodePublishVolume for an outside store: a live Pod waits for its files and Secrets, and a
//! deleting one for nothing.

use std::{pin::pin, sync::Arc, time::Duration};

use keyrail_api::{
    pod::PodFacts,
    secrets_store::{CLASS_ATTRIBUTE, Class, DRIVER},
};
use keyrail_bus::{Retries, TraceId};
use keyrail_kube::Key;
use keyrail_node::{
    driver::{Driver, DriverInfo, Failure, HeldCall},
    kubelet::Target,
    limits,
};
use keyrail_provider::{Fetched, is_same_fault};
use keyrail_runtime::{Backoff, clock};
use keyrail_volume::{Notice, ObjectName, Reason, options::StoreOptions};
use tokio::time::{Instant, sleep, timeout};

use super::{refresh, state::SecretsStore};
use crate::{
    driver::{Mounted, new_record},
    reload,
    volumes::{Fetch, Record, VolumeHandle, VolumeState},
};

/// A store may charge for each call, or lock an account that keeps failing.
const STORE_RETRY: Backoff = Backoff {
    first: Duration::from_secs(1),
    longest: Duration::from_secs(16),
};
const SLOW: Duration = Duration::from_secs(5);

#[tonic::async_trait]
impl Driver for SecretsStore {
    fn info(&self) -> DriverInfo {
        DriverInfo {
            name: DRIVER,
            has_topology: false,
            sets_group: true,
            declared_in: "volumes[].csi",
        }
    }

    async fn publish(self: Arc<Self>, mut call: HeldCall) -> Result<(), Failure> {
        let handle = self.volumes.handle(&call.request.target);
        call.end_when(handle.unpublished());
        let _on_hang_up = call.cancel.clone().drop_guard();
        // The volume is mounted before its provider is asked. A separate task does the work, so
        // that it can clean up even if the kubelet hangs up.
        let answer = tokio::spawn(TraceId::carry(async move {
            let outcome = self.mount(&call, &handle).await;
            if outcome.is_ok() {
                refresh::start_or_update(&self, &handle, call.request.clone());
            }
            match outcome {
                // The kubelet repeats its call every minute or so, which is not worth a log
                // line or a count.
                Ok(Mounted::Kept) => Ok(()),
                outcome => call.finish(outcome.map(Mounted::metric_label)),
            }
        }));
        answer.await.unwrap_or_else(|_| Err(Failure::ended_early()))
    }

    async fn unpublish(self: Arc<Self>, target: Target) -> Result<(), Notice> {
        let removed = self.volumes.handle(&target).unpublish().await;
        self.latest_calls.lock().remove(&target);
        removed.map_err(|error| error.notice())
    }
}

impl SecretsStore {
    async fn mount(&self, call: &HeldCall, handle: &VolumeHandle) -> Result<Mounted, Failure> {
        if handle.state().await? == VolumeState::Complete {
            return Ok(Mounted::Kept);
        }
        let record = new_record(&call.request, call.volume_name());
        if !call.request.is_read_only {
            let fault = "the volume is not read-only: set `readOnly: true` beside its `driver`";
            return Err(Failure::BadOptions(Notice::new(
                Reason::InvalidOption,
                fault,
            )));
        }
        if handle.adopt_provided(record.clone()).await? {
            return Ok(Mounted::Adopted);
        }
        let outcome = async {
            let _lock = call
                .hold_while_pod_lives(async { Ok(handle.lock_for_fetch().await) })
                .await?;
            let filled = call
                .hold_while_pod_lives(self.fill(call, handle, record))
                .await;
            if filled.is_err() {
                handle.clean_up_failed_fetch().await;
            }
            filled
        };
        match outcome.await {
            // Its containers may be running on what is left.
            Err(Failure::PodIsDeleting) if handle.has_content().await? => Ok(Mounted::Kept),
            outcome => outcome,
        }
    }

    async fn fill(
        &self,
        call: &HeldCall,
        handle: &VolumeHandle,
        mut record: Record,
    ) -> Result<Mounted, Failure> {
        // The call that held the fetch lock before this one may have filled the volume.
        if handle.state().await? == VolumeState::Complete {
            return Ok(Mounted::Kept);
        }
        let pod = call.live_pod().await?;
        let volume = pod
            .outside
            .iter()
            .flat_map(|it| &it.volumes)
            .find(|it| it.name == *call.volume_name());
        let volume = volume.ok_or_else(|| call.not_in_spec())?;
        let name = volume.class.as_ref().ok_or_else(|| {
            let fix =
                format_args!("set volumeAttributes.{CLASS_ATTRIBUTE} to the name of a class in the Pod's namespace");
            Failure::BadOptions(Notice::new(Reason::InvalidOption, fix))
        })?;
        let options = pod
            .store_options(&volume.name)
            .map_err(|faults| Failure::BadOptions(faults.into()))?;
        let unavailable = reload::unavailable(self.sends_signals, options.reload.as_ref());
        StoreOptions::ignored(&volume.options)
            .chain(unavailable)
            .chain(useless_signal(&pod, &volume.name, &options))
            .for_each(|warning| call.warn(&warning));
        let (class, fetched) = self.obtain(call, handle, name, &record).await;
        let private = fetched
            .files
            .iter()
            .find(|(_, file)| file.mode & 0o004 == 0);
        if let Some((container, (file, _))) = volume.locked_out_container.as_ref().zip(private) {
            let fix =
                "set securityContext.fsGroup on the Pod, and give the file a mode such as 0440";
            let cause = format!("container {container} is not root, and cannot read {file}: {fix}");
            call.warn(&Notice::new(Reason::UnreadableFiles, cause));
        }
        let asked = refresh::asked(&pod, &class);
        record.fetch = Some(Fetch {
            at: clock::now(),
            asked,
            objects: fetched.objects,
            ..Fetch::default()
        });
        record.waited_until = call.last_cause().map(|_| clock::now());
        handle
            .provide(record, fetched.files, fetched.wants_links)
            .await?;
        Ok(Mounted::Provided)
    }

    /// Returns once the files are fetched and their Secrets written, so that a container's `env`
    /// finds those.
    async fn obtain(
        &self,
        call: &HeldCall,
        handle: &VolumeHandle,
        name: &ObjectName,
        record: &Record,
    ) -> (Arc<Class>, Fetched) {
        let key = Key::new(&record.pod.namespace, name);
        let mut kept = None::<(String, Fetched)>;
        let mut store_failures = 0_u32;
        let mut retries = Retries::default();
        loop {
            let mut changes = self.classes.changes();
            let attempt = async {
                let class = self.classes.get(&record.pod.namespace, name).await?;
                class.warnings.iter().for_each(|warning| call.warn(warning));
                // The store is not asked again while only the Secrets are missing.
                let fetched = match kept.take().filter(|(version, _)| *version == class.version) {
                    Some((_, fetched)) => fetched,
                    None => self.fetch_with_permit(call, handle, &class, record).await?,
                };
                match self
                    .sync_secrets(record, &class, &fetched.files, |_| true, &mut retries)
                    .await
                {
                    Ok(_) => Ok((class, fetched)),
                    Err(cause) => {
                        kept = Some((class.version.clone(), fetched));
                        Err(cause)
                    }
                }
            };
            let cause = match attempt.await {
                Ok(obtained) => return obtained,
                Err(cause) => cause,
            };
            let asked_the_store = [
                Reason::ProviderFailed,
                Reason::TemplateFailed,
                Reason::OverBudget,
            ];
            let pause = if asked_the_store.into_iter().any(|it| cause.is(it)) {
                store_failures = store_failures.saturating_add(1);
                STORE_RETRY.after(store_failures)
            } else {
                store_failures = 0;
                retries.pause()
            };
            wait_for(call, cause);
            let _ = timeout(pause, changes.of(&key)).await;
        }
    }

    async fn fetch_with_permit(
        &self,
        call: &HeldCall,
        handle: &VolumeHandle,
        class: &Class,
        record: &Record,
    ) -> Result<Fetched, Notice> {
        let mut permit = pin!(self.provider_permit(class, record));
        let _permit = match timeout(SLOW, &mut permit).await {
            Ok(permit) => permit,
            Err(_) => {
                wait_for(call, limits::throttled(&record.pod.namespace));
                permit.await
            }
        };
        let warn_if_slow = async {
            sleep(SLOW.min(call.deadline.duration_since(Instant::now()) / 2)).await;
            // The provider's own error from an earlier try says more.
            if call
                .last_cause()
                .is_none_or(|cause| !cause.is(Reason::ProviderFailed))
            {
                let what = "has not answered yet: check its log, and its way to the store";
                wait_for(
                    call,
                    self.providers
                        .notice(Reason::ProviderSilent, &class.provider, what),
                );
            }
            std::future::pending().await
        };
        tokio::select! {
            fetched = self.fetch(class, &call.request, handle, record) => fetched,
            never = warn_if_slow => never,
        }
    }
}

fn useless_signal(pod: &PodFacts, volume: &ObjectName, options: &StoreOptions) -> Option<Notice> {
    let container = pod
        .sub_path_container(volume)
        .filter(|_| options.reload.is_some() && !options.restarts)?;
    let (name, fix) = (
        &container.name,
        "mount the whole volume, or ask for a restart",
    );
    Some(Notice::new(
        Reason::SubPathMount,
        format_args!("container {name} mounts it by subPath, and will never see new files: {fix}"),
    ))
}

/// Stores put request ids into their errors, which must not make an Event of each attempt.
fn wait_for(call: &HeldCall, cause: Notice) {
    match call.last_cause() {
        Some(last) if is_same_fault(&last.message, &cause.message) => call.wait_silently_for(cause),
        _ => call.wait_for(cause),
    }
}
