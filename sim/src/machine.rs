//! A place where one of Keyrail's servers runs, is cut off, and is killed and started again.

use std::{
    cell::{Cell, RefCell},
    fmt, fs,
    path::PathBuf,
    rc::Rc,
    time::Duration,
};

use clap::Parser;
use keyrail_bus::{Bus, Identity, Link};
use keyrail_runtime::{CancellationToken, Server};
use tokio::{
    sync::watch,
    task::{JoinHandle, spawn_local},
    time::Instant,
};
use tonic::service::Routes;

use crate::{
    api::{self, TOKEN_PREFIX},
    cluster::{Cluster, SYSTEM},
    reach::Reach,
};

/// How long a watch may take to notice that its connection went silent, and to resume.
const WATCHES_RESUME: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Issuer,
    Restarter,
    Node,
}

pub struct Machine {
    pub name: String,
    pub role: Role,
    /// For a node, the kubelet's directory.
    pub root: PathBuf,
    cluster: Rc<Cluster>,
    api: Cell<Reach>,
    bus: Cell<Reach>,
    process: RefCell<Option<Process>>,
}

struct Process {
    api: watch::Sender<Reach>,
    bus: watch::Sender<Reach>,
    link: Link,
    server: Server,
    csi: Rc<RefCell<Option<Routes>>>,
    ended: CancellationToken,
    /// From when its caches must be current, if they can be.
    is_informed_from: Option<Instant>,
    task: JoinHandle<()>,
}

impl Machine {
    pub fn new(cluster: &Rc<Cluster>, role: Role, name: String) -> Rc<Self> {
        let root = cluster.directory.path().join(&name);
        fs::create_dir_all(root.join("pods")).unwrap();
        fs::write(root.join("token"), format!("{TOKEN_PREFIX}{name}")).unwrap();
        Rc::new(Self {
            name,
            role,
            root,
            cluster: cluster.clone(),
            api: Cell::new(Reach::Open),
            bus: Cell::new(Reach::Open),
            process: RefCell::default(),
        })
    }

    /// Does nothing if the server runs.
    pub fn start(&self) {
        if self.process.borrow().is_some() {
            return;
        }
        let server = Server {
            namespace: SYSTEM.to_owned(),
            ..Server::default()
        };
        let api = watch::Sender::new(self.api.get());
        let bus = watch::Sender::new(Reach::Refused);
        let (link, csi) = (Link::new(&server), Rc::<RefCell<_>>::default());
        let client = api::client(&self.cluster.store, api.subscribe());
        let connect = |identity| {
            let transport = self.cluster.nats.connect(bus.subscribe());
            let credentials = self.cluster.credentials(identity);
            Bus::over(transport, link.clone(), identity, credentials, &server)
        };
        let own = server.clone();
        let task = match self.role {
            Role::Issuer => {
                let flags = issuer::Flags::parse_from(["issuer", "--cluster-domain=cluster.local"]);
                let (bus, audit) = (connect(Identity::Issuer), self.cluster.audit.clone());
                spawn_local(async { issuer::serve(own, flags, client, bus, audit).await.unwrap() })
            }
            Role::Restarter => spawn_local(restarter::serve(own, client)),
            Role::Node => {
                let (flags, bus, csi) =
                    (self.node_flags(), connect(Identity::CsiNode), csi.clone());
                spawn_local(async move {
                    let listen = async |_: &str, services| {
                        csi.replace(Some(services));
                        own.stop.cancelled().await;
                        Ok(())
                    };
                    csi_node::serve(&own, &flags, client, bus, listen)
                        .await
                        .unwrap();
                })
            }
        };
        self.process.replace(Some(Process {
            api,
            bus,
            link,
            server,
            csi,
            ended: CancellationToken::new(),
            is_informed_from: (self.api.get() == Reach::Open).then(Instant::now),
            task,
        }));
        self.set_bus(self.bus.get());
    }

    fn node_flags(&self) -> csi_node::Flags {
        let root = self.root.display();
        csi_node::Flags::parse_from([
            "csi-node",
            "--unprivileged",
            "--ready-keys=0",
            &format!("--node-name={}", self.name),
            &format!("--kubelet-dir={root}"),
            &format!("--token-file={root}/token"),
            &format!("--check-every={}s", self.cluster.check_every.as_secs()),
        ])
    }

    /// As SIGKILL does.
    pub fn kill(&self) {
        if let Some(process) = self.process.take() {
            // Cut off first, so that the tasks that it has spawned end without a last word.
            process.api.send_replace(Reach::Refused);
            process.bus.send_replace(Reach::Refused);
            process.task.abort();
            process.server.stop.cancel();
            process.ended.cancel();
            process.csi.take();
        }
    }

    /// As SIGTERM does. The server has ended once [`Self::has_stopped`].
    pub fn stop(&self) {
        if let Some(process) = &*self.process.borrow() {
            process.server.stop.cancel();
        }
    }

    pub fn is_ready(&self) -> bool {
        let process = self.process.borrow();
        process
            .as_ref()
            .is_some_and(|it| it.server.readiness.pending().is_empty())
    }

    pub fn has_stopped(&self) -> bool {
        let process = self.process.borrow();
        process.as_ref().is_none_or(|it| it.task.is_finished())
    }

    pub fn set_api(&self, reach: Reach) {
        if self.api.replace(reach) != reach
            && let Some(process) = &mut *self.process.borrow_mut()
        {
            process.api.send_replace(reach);
            process.is_informed_from =
                (reach == Reach::Open).then(|| Instant::now() + WATCHES_RESUME);
        }
    }

    pub fn set_bus(&self, reach: Reach) {
        self.bus.set(reach);
        if let Some(process) = &*self.process.borrow() {
            match (process.bus.send_replace(reach), reach) {
                (_, Reach::Refused) => process.link.down("the simulation has cut it"),
                (Reach::Refused, _) => process.link.up(),
                _ => {}
            }
        }
    }

    /// From when the server has had every chance to know what the API server knows.
    pub fn is_informed_from(&self) -> Option<Instant> {
        self.process.borrow().as_ref()?.is_informed_from
    }

    /// Whether the server runs and holds its Lease.
    pub fn leads(&self) -> bool {
        let process = self.process.borrow();
        let metrics = process
            .as_ref()
            .and_then(|it| it.server.metrics.encode().ok());
        metrics.is_some_and(|it| it.contains("\nkeyrail_lease_held 1\n"))
    }

    /// csi-node's services, and a token that is cancelled when the process ends.
    pub fn csi(&self) -> Option<(Routes, CancellationToken)> {
        let process = self.process.borrow();
        let process = process.as_ref()?;
        Some((process.csi.borrow().clone()?, process.ended.clone()))
    }
}

impl fmt::Debug for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
