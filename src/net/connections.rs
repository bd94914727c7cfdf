//! Serves one connection, and bounds what it can cost. `axum::serve` has no TLS, timers or cap.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use axum::{Extension, Router};
use futures::{FutureExt, TryFutureExt};
use hyper::Request;
use hyper::body::Incoming;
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
use tower::{Layer, ServiceExt};

use super::queue::Ticket;
use super::settings::Limits;
use crate::pki::Certificate;
use crate::telemetry::metrics::METRICS;

const LARGEST_HEAD: usize = 16 << 10;
const MOST_HEADERS: usize = 64;

/// After this, a connection gets no further request, so a busy client cannot keep its slot for ever.
const LIFETIME: Duration = Duration::from_secs(60);

/// How long a connection that has sent something may wait for a slot. `node-join` waits as long for its handshake.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// While every slot is taken, a client has this long for its handshake and its first request. A booting machine can be
/// slow. It is under five seconds, after which older clients give up their own wait for a slot.
const PATIENCE: Duration = Duration::from_secs(4);

/// This replaces [`PATIENCE`] for a source that is flooding, and for a connection that has had a reply.
const SHORT_PATIENCE: Duration = Duration::from_secs(1);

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

    fn has_waited(&self, limit: Duration) -> bool {
        self.0.lock().is_some_and(|since| since.elapsed() >= limit)
    }
}

/// A connection that has a slot.
struct Served {
    ticket: Ticket,
    has_had_reply: Arc<AtomicBool>,
}

impl Served {
    fn has_had_reply(&self) -> bool {
        self.has_had_reply.load(Ordering::Relaxed)
    }

    /// Returns once the client is too slow to keep its slot. In a storm every slot is taken too, so only a source that
    /// has already stalled many connections is hurried.
    async fn until_too_slow(&self, activity: &Activity) {
        let is_hurried = || self.has_had_reply() || self.ticket.is_source_flooding();
        let patience = || if is_hurried() { SHORT_PATIENCE } else { PATIENCE };
        wait_until(|| self.ticket.is_port_full() && activity.has_waited(patience())).await;
        if !self.has_had_reply() {
            self.ticket.note_stall();
        }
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
    pub(super) async fn connection(self: Arc<Self>, stream: std::net::TcpStream, mut ticket: Ticket) {
        let Ok(stream) = TcpStream::from_std(stream) else { return };
        let slot = tokio::select! {
            slot = ticket.slot(async { _ = stream.readable().await }) => slot,
            () = self.until_wait_ends(&stream) => return METRICS.count_drop("slow"),
            () = self.stopping.cancelled() => return,
        };
        match slot {
            // This future is boxed, so that a connection that is still waiting does not hold memory for it.
            Some(slot) => Box::pin(self.serve_in_slot(stream, ticket, slot)).await,
            None => METRICS.count_drop("no-room"),
        }
    }

    /// Returns once a connection must stop waiting for a slot. A silent one stops sooner.
    async fn until_wait_ends(&self, stream: &TcpStream) {
        let read_timeout = self.limits.read_timeout.0;
        sleep(read_timeout).await;
        if stream.readable().now_or_never().is_some() {
            sleep(LONGEST_WAIT.saturating_sub(read_timeout)).await;
        }
    }

    async fn serve_in_slot(&self, stream: TcpStream, ticket: Ticket, slot: OwnedSemaphorePermit) {
        // Skip the handshake if the client has already hung up, as a balancer's health check does.
        if self.endpoint.tls().is_some()
            && stream.ready(Interest::READABLE).await.is_ok_and(|ready| ready.is_read_closed())
        {
            return;
        }
        let activity = Activity(Arc::new(Mutex::new(Some(Instant::now()))));
        let slot = Arc::new(slot);
        let address = ticket.source();
        let peer = Peer { address, certificates: Arc::new([]), activity: activity.clone(), _slot: Arc::clone(&slot) };
        let served = Served { ticket, has_had_reply: Arc::default() };
        tokio::select! {
            biased;
            () = self.handshake(stream, peer, &served) => {}
            () = served.until_too_slow(&activity) => METRICS.count_drop("slow"),
        }
    }

    async fn handshake(&self, stream: TcpStream, peer: Peer, served: &Served) {
        let address = peer.address;
        let _ = stream.set_nodelay(true);
        let Some(tls) = self.endpoint.tls() else { return self.serve(stream, peer, served).await };
        let mut start = [0; 6];
        let _ = stream.peek(&mut start).now_or_never();
        // The TLS state is boxed. Otherwise each future that it passes through would reserve memory for a copy.
        let handshake = Box::pin(tls.accept(stream).map_ok(Box::new));
        match self.stopping.run_until_cancelled(timeout(self.limits.read_timeout.0, handshake)).await {
            Some(Ok(Ok(stream))) => {
                let certificates = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
                self.serve(stream, Peer { certificates, ..peer }, served).await;
            }
            Some(Ok(Err(error))) if error.kind() == io::ErrorKind::InvalidData => {
                let other = other_protocol(&start);
                self.endpoint.note_failed_handshake(address, other.unwrap_or(&error.to_string()), other.is_some());
            }
            Some(_) | None => {}
        }
    }

    async fn serve(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, served: &Served) {
        self.answer(&mut stream, peer, served).await;
        let _ = timeout(LINGER, tokio::io::copy(&mut stream.take(MOST_UNREAD), &mut tokio::io::sink())).await;
    }

    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, served: &Served) {
        let has_had_reply = Arc::clone(&served.has_had_reply);
        let service = Extension(peer).layer(self.router.clone());
        let service = ServiceExt::<Request<Incoming>>::map_response(service, move |response| {
            has_had_reply.store(true, Ordering::Relaxed);
            response
        });
        let connection = http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(self.limits.read_timeout.0)
            // A join goes on after a hang-up anyway, and watching for one takes another buffer.
            .half_close(true)
            .max_buf_size(LARGEST_HEAD)
            .max_headers(MOST_HEADERS)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service));
        let mut connection = std::pin::pin!(connection);
        tokio::select! {
            biased;
            _ = &mut connection => return,
            _ = timeout(LIFETIME, self.stopping.cancelled()) => {}
            // While others wait, a connection gets no further request.
            () = wait_until(|| served.ticket.is_port_full() && served.has_had_reply()) => {}
        }
        connection.as_mut().graceful_shutdown();
        // A request that has begun still gets time for its headers, its body and its join.
        let Limits { read_timeout, join_timeout, .. } = self.limits;
        let _ = timeout(read_timeout.0.saturating_mul(2).saturating_add(join_timeout.0), connection).await;
    }
}

/// Waits for at least [`SHORT_PATIENCE`], and then until the condition holds.
async fn wait_until(holds: impl Fn() -> bool) {
    sleep(SHORT_PATIENCE).await;
    while !holds() {
        sleep(SHORT_PATIENCE / 4).await;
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
