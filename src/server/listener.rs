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
use crate::tasks::supervised;

/// The kernel caps it at `net.core.somaxconn`.
const BACKLOG: i32 = 8192;

/// A client gives up its handshake after five seconds, so a longer line would be of no use.
const MOST_WAITING: u64 = 4096;

/// `[::]` means both families, or IPv4 alone on a host without IPv6.
pub fn bind(address: SocketAddr) -> Result<TcpListener> {
    let bound = match listen(address) {
        Err(error) if address.ip() == Ipv6Addr::UNSPECIFIED && error.kind() != io::ErrorKind::AddrInUse => {
            listen((Ipv4Addr::UNSPECIFIED, address.port()).into())
        }
        other => other,
    };
    bound.with_context(|| format!("cannot listen on {address}"))
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// The thread that accepts. It also serves the API server's webhook and the kubelet's probes, from places of their own.
pub struct AcceptRuntime(Option<Runtime>);

impl AcceptRuntime {
    pub fn start() -> Result<Self> {
        let runtime = Builder::new_multi_thread()
            .worker_threads(1)
            .max_blocking_threads(2)
            .thread_name("front")
            .enable_all()
            .build();
        Ok(Self(Some(runtime.context("cannot start a thread")?)))
    }

    /// Serves the port until the server stops, with this many places.
    pub fn serve(&self, listener: TcpListener, service: Service, places: u16) -> Result<()> {
        let front = self.0.as_ref().context("the server has stopped")?.handle();
        let listener = {
            let _inside = front.enter();
            tokio::net::TcpListener::from_std(listener)?
        };
        // Waiting connections must leave files for everything else.
        let files = rlimit::increase_nofile_limit(4 * MOST_WAITING).unwrap_or(1024);
        let room = (files.saturating_sub(2 * u64::from(places)) / 3)
            .clamp(16, MOST_WAITING)
            .min(16 * u64::from(places).max(16));
        let queue = || Ok::<_, anyhow::Error>(ConnectionQueue::new(places.into(), usize::try_from(room)?));
        let lanes = Lanes { near: (front.clone(), queue()?), far: (service.fixed.runtime.clone(), queue()?) };
        let accepting =
            service.fixed.stopping.clone().run_until_cancelled_owned(accept(listener, Arc::new(service), lanes));
        front.spawn(supervised("accepts connections", accepting));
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

struct Lanes {
    near: (Handle, Arc<ConnectionQueue>),
    far: (Handle, Arc<ConnectionQueue>),
}

async fn accept(listener: tokio::net::TcpListener, service: Arc<Service>, lanes: Lanes) {
    loop {
        // As a plain socket, so that the runtime that serves it can take it over.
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
        let is_near = [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()].contains(&address)
            || stream.local_addr().is_ok_and(|own| own.ip().to_canonical() == address)
            || service.live.get().webhook_callers.iter().any(|network| network.contains(&address));
        let (runtime, queue) = if is_near { &lanes.near } else { &lanes.far };
        match queue.enter(address) {
            Some(ticket) => {
                let connection = Arc::clone(&service).connection(stream, address, ticket, Arc::clone(queue));
                service.fixed.tasks.spawn_on(connection, runtime);
            }
            None => service.fixed.metrics.count_drop("no-room"),
        }
        // Or a burst of them would keep the webhook waiting.
        tokio::task::yield_now().await;
    }
}
