//! Serves one connection, and bounds what it can cost. `axum::serve` has no TLS, timers or cap.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::{Extension, Router};
use futures::{FutureExt, TryFutureExt};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest};
use tokio::net::TcpStream;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::Layer;

use super::queue::{ConnectionQueue, Ticket};
use super::settings::Limits;
use crate::pki::Certificate;
use crate::telemetry::metrics::METRICS;

const LARGEST_HEAD: usize = 16 << 10;
const MOST_HEADERS: usize = 64;

/// After this, a connection gets no further request, so a busy client cannot keep its slot for ever.
const LIFETIME: Duration = Duration::from_secs(60);

/// While every slot is taken, this replaces both [`LIFETIME`] and the time that a client has to send its request.
const WHEN_FULL: Duration = Duration::from_secs(1);

/// How long unread input is drained. Closing with input unread resets the connection, and the client may then lose
/// the reply that says what was wrong.
const LINGER: Duration = Duration::from_millis(250);
const MOST_UNREAD: u64 = 256 << 10;

/// Who is on the other end of a connection.
#[derive(Clone)]
pub struct Peer {
    pub address: IpAddr,
    /// The client holds the first one's key. Nothing else about them has been checked.
    pub certificates: Arc<[Certificate]>,
    pub activity: Activity,
    /// A join outlives a caller who hangs up, and keeps the slot until it ends.
    _slot: Arc<OwnedSemaphorePermit>,
}

/// Since when we have been waiting for the client. It is `None` while the client is waiting for us.
#[derive(Clone)]
pub struct Activity(Arc<Mutex<Option<Instant>>>);

impl Activity {
    /// Runs `work`. The connection does not count as slow meanwhile.
    pub async fn during<T>(&self, work: impl Future<Output = T>) -> T {
        *self.0.lock() = None;
        let outcome = work.await;
        *self.0.lock() = Some(Instant::now());
        outcome
    }

    fn is_slow(&self) -> bool {
        self.0.lock().is_some_and(|since| since.elapsed() >= WHEN_FULL)
    }
}

/// What a port needs from the server. The answers can change with each reload.
pub trait Endpoint: Send + Sync {
    /// Absent for plain HTTP.
    fn tls(&self) -> Option<TlsAcceptor>;

    /// Whether this source is served from the priority slots, as the host itself always is.
    fn has_priority(&self, source: IpAddr) -> bool;

    /// `is_not_tls` means that the first bytes were those of another protocol.
    fn note_failed_handshake(&self, source: IpAddr, cause: &str, is_not_tls: bool);
}

/// Everything that is needed to serve one port.
pub struct Service {
    pub router: Router,
    pub endpoint: Box<dyn Endpoint>,
    pub limits: Limits,
    /// Tracks each connection, so that a shutdown can wait for them.
    pub tasks: TaskTracker,
    pub stopping: CancellationToken,
}

impl Service {
    pub(super) async fn connection(
        self: Arc<Self>,
        stream: std::net::TcpStream,
        address: IpAddr,
        ticket: Ticket,
        queue: Arc<ConnectionQueue>,
    ) {
        let Ok(stream) = TcpStream::from_std(stream) else { return };
        let slot = tokio::select! {
            slot = timeout(self.limits.read_timeout.0, ticket.slot(async { _ = stream.readable().await })) => slot,
            () = self.stopping.cancelled() => return,
        };
        match slot {
            // This future is boxed, so that a connection that is still waiting does not hold memory for it.
            Ok(Some(slot)) => Box::pin(self.serve_in_slot(stream, address, slot, &queue)).await,
            Ok(None) => METRICS.count_drop("no-room"),
            Err(_) => METRICS.count_drop("slow"),
        }
    }

    async fn serve_in_slot(
        &self,
        stream: TcpStream,
        address: IpAddr,
        slot: OwnedSemaphorePermit,
        queue: &ConnectionQueue,
    ) {
        // Skip the handshake if the client has already hung up, as a balancer's health check does.
        if self.endpoint.tls().is_some()
            && stream.ready(Interest::READABLE).await.is_ok_and(|ready| ready.is_read_closed())
        {
            return;
        }
        let activity = Activity(Arc::new(Mutex::new(Some(Instant::now()))));
        let slot = Arc::new(slot);
        let peer = Peer { address, certificates: Arc::new([]), activity: activity.clone(), _slot: Arc::clone(&slot) };
        tokio::select! {
            biased;
            () = self.handshake(stream, peer, queue) => {}
            () = wait_until(|| queue.is_full() && activity.is_slow()) => METRICS.count_drop("slow"),
        }
    }

    async fn handshake(&self, stream: TcpStream, peer: Peer, queue: &ConnectionQueue) {
        let address = peer.address;
        let _ = stream.set_nodelay(true);
        let Some(tls) = self.endpoint.tls() else { return self.serve(stream, peer, queue).await };
        let mut start = [0; 6];
        let _ = stream.peek(&mut start).now_or_never();
        // The TLS state is boxed. Otherwise each future that it passes through would reserve memory for a copy.
        let handshake = Box::pin(tls.accept(stream).map_ok(Box::new));
        match self.stopping.run_until_cancelled(timeout(self.limits.read_timeout.0, handshake)).await {
            Some(Ok(Ok(stream))) => {
                let certificates = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
                self.serve(stream, Peer { certificates, ..peer }, queue).await;
            }
            Some(Ok(Err(error))) if error.kind() == io::ErrorKind::InvalidData => {
                let other = other_protocol(&start);
                self.endpoint.note_failed_handshake(address, other.unwrap_or(&error.to_string()), other.is_some());
            }
            Some(_) | None => {}
        }
    }

    async fn serve(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, queue: &ConnectionQueue) {
        self.answer(&mut stream, peer, queue).await;
        let _ = timeout(LINGER, tokio::io::copy(&mut stream.take(MOST_UNREAD), &mut tokio::io::sink())).await;
    }

    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, queue: &ConnectionQueue) {
        let service = TowerToHyperService::new(Extension(peer).layer(self.router.clone()));
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.limits.read_timeout.0)
            // A join goes on after a hang-up anyway, and watching for one takes another buffer.
            .half_close(true)
            .max_buf_size(LARGEST_HEAD)
            .max_headers(MOST_HEADERS)
            .serve_connection(TokioIo::new(stream), service);
        let mut connection = std::pin::pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = timeout(LIFETIME, self.stopping.cancelled()) => {}
            () = wait_until(|| queue.is_full()) => {}
        }
        connection.as_mut().graceful_shutdown();
        // A request that has begun still gets time for its headers, its body and its join.
        let Limits { read_timeout, join_timeout, .. } = self.limits;
        let _ = timeout(read_timeout.0.saturating_mul(2).saturating_add(join_timeout.0), connection).await;
    }
}

/// Waits for at least [`WHEN_FULL`], and then until the condition holds.
async fn wait_until(holds: impl Fn() -> bool) {
    sleep(WHEN_FULL).await;
    while !holds() {
        sleep(WHEN_FULL / 4).await;
    }
}

/// Names the mistake, if a connection starts with something other than TLS that a balancer is known to send.
fn other_protocol(start: &[u8; 6]) -> Option<&'static str> {
    match start {
        b"PROXY " | b"\r\n\r\n\0\r" => Some(
            "it began with a PROXY protocol header, which this server does not take; turn that off in the balancer",
        ),
        [b'P', b'O', b'S', b'T', b' ', _] => {
            Some("it was plain HTTP; use https://, and have a balancer pass TLS through")
        }
        _ => None,
    }
}
