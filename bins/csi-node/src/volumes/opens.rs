//! Notes which volumes' files are opened, with inotify.
//!
//! That works through a read-only mount, and a `stat` does not count. Each watch fires once, so
//! whatever a Pod does, it causes two events for each file that we write.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::{AsRawFd, OwnedFd},
};

use keyrail_node::kubelet::Target;
use keyrail_volume::ObjectName;
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use super::{holding::Part, record::Record};

/// Half of what the smallest kernels allow a user. Their events also fit into the kernel's queue.
const MOST_WATCHES: usize = 4096;
const MOST_PER_NAMESPACE: usize = MOST_WATCHES / 4;

#[derive(Default)]
pub(super) struct Opens(Mutex<State>);

#[derive(Default)]
struct State {
    /// Made at the first need, and tried again at the next if the node has run out of them.
    inotify: Option<OwnedFd>,
    watches: HashMap<i32, Watch>,
}

struct Watch {
    target: Target,
    namespace: ObjectName,
    part: Part,
    /// Its file is written aside, and is not the volume's yet.
    is_new: bool,
    has_fired: bool,
}

impl Opens {
    /// Watches `file`, which the volume of `record` has, or with `is_new` is about to have.
    ///
    /// Without the watch, no open is seen. The program then counts as one that reads only once.
    pub fn watch(&self, record: &Record, part: Part, file: &File, is_new: bool) -> bool {
        let watch = Watch {
            target: record.target.clone(),
            namespace: record.pod.namespace.clone(),
            part,
            is_new,
            has_fired: false,
        };
        let added = self.0.lock().add(file, watch);
        let warn = |error: &io::Error| {
            tracing::warn!(pod = %record.pod, volume = %record.volume, %error, "cannot see whether the program reads its files");
        };
        added.inspect_err(warn).is_ok()
    }

    /// Goes over to the new files of `parts`, and returns the parts whose old files were opened.
    /// After this, the old files can be read without that counting.
    pub fn hand_over(&self, target: &Target, parts: &HashSet<Part>) -> HashSet<Part> {
        let mut state = self.0.lock();
        state.read_events();
        let old = state.remove(|it| it.target == *target && !it.is_new && parts.contains(&it.part));
        let own = state.watches.values_mut().filter(|it| it.target == *target);
        own.for_each(|it| it.is_new = false);
        old.iter()
            .filter(|it| it.has_fired)
            .map(|it| it.part)
            .collect()
    }

    /// The volumes for which [`Self::take`] has something.
    pub fn opened(&self) -> HashSet<Target> {
        let mut state = self.0.lock();
        state.read_events();
        let fired = state.watches.values().filter(|it| it.has_fired);
        fired.map(|it| it.target.clone()).collect()
    }

    /// The parts of a volume that have been opened since the last call.
    pub fn take(&self, target: &Target) -> HashSet<Part> {
        let fired = self
            .0
            .lock()
            .remove(|it| it.target == *target && it.has_fired);
        fired.iter().map(|it| it.part).collect()
    }

    pub fn forget(&self, target: &Target) {
        self.0.lock().remove(|it| it.target == *target);
    }
}

impl State {
    fn add(&mut self, file: &File, watch: Watch) -> io::Result<()> {
        let own = self
            .watches
            .values()
            .filter(|it| it.namespace == watch.namespace);
        if self.watches.len() >= MOST_WATCHES || own.count() >= MOST_PER_NAMESPACE {
            return Err(io::Error::other(format!(
                "a node watches {MOST_WATCHES} files, and {MOST_PER_NAMESPACE} of one namespace"
            )));
        }
        let inotify = match self.inotify.take() {
            Some(inotify) => inotify,
            None => inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?,
        };
        // By its descriptor, since the Pod could make a path lead elsewhere.
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let once = WatchFlags::OPEN | WatchFlags::ONESHOT;
        let id = inotify::add_watch(&*self.inotify.insert(inotify), path, once)?;
        self.watches.insert(id, watch);
        Ok(())
    }

    fn read_events(&mut self) {
        let Some(inotify) = &self.inotify else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            let Some(watch) = self.watches.get_mut(&event.wd()) else {
                continue;
            };
            watch.has_fired |= event.events().contains(ReadFlags::OPEN);
            // Its file has gone.
            if !watch.has_fired && event.events().contains(ReadFlags::IGNORED) {
                self.watches.remove(&event.wd());
            }
        }
    }

    fn remove(&mut self, is_done: impl Fn(&Watch) -> bool) -> Vec<Watch> {
        let removed = self.watches.extract_if(|_, it| is_done(it));
        let end = |(id, watch)| {
            // The kernel has ended one that has fired.
            let _ = self
                .inotify
                .as_ref()
                .map(|it| inotify::remove_watch(it, id));
            watch
        };
        removed.map(end).collect()
    }
}
