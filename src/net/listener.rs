//! Accepts connections, on a thread that a storm of joins cannot hold up.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use socket2::{Domain, Socket, Type};
use tokio::runtime::{Builder, Handle, Runtime};

use super::connections::Service;
use super::queue::ConnectionQueue;
use crate::system::tasks::supervised;
use crate::telemetry::metrics::METRICS;

/// The kernel caps it at `net.core.somaxconn`.
const BACKLOG: i32 = 8192;

/// The kernel would otherwise take a whole download at once. That counts against the pod's memory, and hides whether the
/// client still reads.
#[cfg(target_os = "linux")]
const MOST_UNSENT: u32 = 128 << 10;

/// About as many as can be served before a client gives up its handshake.
const MOST_WAITING: u64 = 8192;

/// How many connections may wait for each slot.
const WAITING_PER_SLOT: u64 = 32;

/// `[::]` means both families, or IPv4 alone on a host without IPv6. Two processes of one user can both listen at a port
/// if each gives `is_shared`.
pub fn bind(address: SocketAddr, is_shared: bool) -> Result<TcpListener> {
    let bound = match listen(address, is_shared) {
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse => {
            listen((Ipv4Addr::UNSPECIFIED, address.port()).into(), is_shared)
        }
        other => other,
    };
    bound.with_context(|| format!("cannot listen on {address}"))
}

fn listen(address: SocketAddr, is_shared: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(is_shared)?;
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(MOST_UNSENT)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// The thread that accepts. It also serves the priority lane, which has the API server's webhook and the kubelet's probes.
pub struct AcceptRuntime(Option<Runtime>);

impl AcceptRuntime {
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .max_blocking_threads(2)
            .thread_name("accept")
            .enable_all()
            .build();
        Ok(Self(Some(runtime.context("cannot start a thread")?)))
    }

    /// Serves the port until the server stops. Each lane serves `slots` connections at once. Public connections run on
    /// the caller's runtime.
    pub fn serve(&self, listener: TcpListener, service: Service, slots: u16) -> Result<()> {
        let own = self.0.as_ref().context("the server has stopped")?.handle();
        let listener = {
            let _inside = own.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        // Waiting connections must leave file descriptors for everything else.
        let files = rlimit::increase_nofile_limit(4 * MOST_WAITING).unwrap_or(1024);
        let spare_files = files.saturating_sub(3 * u64::from(slots)) / 3;
        let wanted = WAITING_PER_SLOT * u64::from(slots).max(8);
        let capacity = usize::try_from(spare_files.clamp(16, MOST_WAITING).min(wanted))?;
        let lane = |runtime: Handle| Lane { runtime, queue: ConnectionQueue::new(slots.into(), capacity) };
        let stopping = service.stopping.clone();
        let accepting = accept(listener, Arc::new(service), lane(own.clone()), lane(Handle::current()));
        own.spawn(supervised("accepts connections", stopping.run_until_cancelled_owned(accepting)));
        Ok(())
    }
}

impl Drop for AcceptRuntime {
    fn drop(&mut self) {
        // A plain drop would block, which is not allowed within another runtime.
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

/// A queue of connections, and the runtime that serves them.
struct Lane {
    runtime: Handle,
    queue: Arc<ConnectionQueue>,
}

async fn accept(listener: tokio::net::TcpListener, service: Arc<Service>, priority: Lane, public: Lane) {
    loop {
        // It is made a plain socket, so that the runtime that serves it can take it over.
        let accepted =
            listener.accept().await.and_then(|(stream, peer)| Ok((stream.into_std()?, peer.ip().to_canonical())));
        let (stream, address) = match accepted {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        let has_priority = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].contains(&address)
            || stream.local_addr().is_ok_and(|own| own.ip().to_canonical() == address)
            || service.endpoint.has_priority(address);
        let Lane { runtime, queue } = if has_priority { &priority } else { &public };
        match queue.enter(address) {
            Some(ticket) => _ = service.tasks.spawn_on(Arc::clone(&service).connection(stream, ticket), runtime),
            None => METRICS.count_drop("no-room"),
        }
        // Without this, a burst of new connections would keep the webhook waiting.
        tokio::task::yield_now().await;
    }
}
