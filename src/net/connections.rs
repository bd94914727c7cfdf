//! Serves one connection, and bounds what it can cost. `axum::serve` has no TLS, timers or cap.

use std::future::poll_fn;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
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
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tower::{Layer, ServiceExt};

use super::queue::Ticket;
use super::settings::Limits;
use super::slot::{ActiveConnection, Activity, Slot};
use crate::limits::SharedSlot;
use crate::pki::Certificate;
use crate::telemetry::metrics::METRICS;
use crate::wire::LONGEST_WAIT;

const LARGEST_HEAD: usize = 16 << 10;
const MOST_HEADERS: usize = 64;

/// After this, a connection gets no further request, so a busy client cannot keep its slot for ever.
const LIFETIME: Duration = Duration::from_secs(60);

/// A download gets this much longer. The user data's curl gives up by then.
const LONGEST_DOWNLOAD: Duration = Duration::from_mins(5);

/// How much of a reply is held, encrypted, for a client that is slow to read.
const TLS_BUFFER: usize = 32 << 10;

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
    slot: Arc<Mutex<Slot>>,
}

impl Peer {
    /// Gives the port's slot back, so that no join waits for a download. The reply must close the connection.
    pub fn begin_download(&self, slot: SharedSlot) {
        *self.slot.lock() = Slot::Download(slot);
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
            slot = ticket.slot(poll_fn(|context| stream.poll_read_ready(context).map(drop))) => slot,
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
        let activity = Activity::start();
        let slot = Arc::new(Mutex::new(Slot::Port { _permit: slot }));
        let address = ticket.source();
        let peer = Peer { address, certificates: Arc::new([]), activity: activity.clone(), slot: Arc::clone(&slot) };
        let active = ActiveConnection::new(ticket, slot, activity);
        tokio::select! {
            biased;
            () = self.handshake(stream, peer, &active) => {}
            () = active.until_too_slow(self.limits.read_timeout.0) => METRICS.count_drop("slow"),
        }
    }

    async fn handshake(&self, stream: TcpStream, peer: Peer, active: &ActiveConnection) {
        let address = peer.address;
        let _ = stream.set_nodelay(true);
        let Some(tls) = self.endpoint.tls() else { return self.serve(stream, peer, active).await };
        let mut start = [0; 6];
        let _ = stream.peek(&mut start).now_or_never();
        // The TLS state is boxed. Otherwise each future that it passes through would reserve memory for a copy.
        let handshake = tls.accept_with(stream, |session| session.set_buffer_limit(Some(TLS_BUFFER)));
        let handshake = Box::pin(handshake.map_ok(Box::new));
        match self.stopping.run_until_cancelled(timeout(self.limits.read_timeout.0, handshake)).await {
            Some(Ok(Ok(stream))) => {
                let certificates = stream.get_ref().1.peer_certificates().unwrap_or_default().into();
                self.serve(stream, Peer { certificates, ..peer }, active).await;
            }
            Some(Ok(Err(error))) if error.kind() == io::ErrorKind::InvalidData => {
                let other = other_protocol(&start);
                self.endpoint.note_failed_handshake(address, other.unwrap_or(&error.to_string()), other.is_some());
            }
            Some(_) | None => {}
        }
    }

    async fn serve(&self, mut stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, active: &ActiveConnection) {
        self.answer(&mut stream, peer, active).await;
        let _ = timeout(LINGER, tokio::io::copy(&mut stream.take(MOST_UNREAD), &mut tokio::io::sink())).await;
    }

    async fn answer(&self, stream: impl AsyncRead + AsyncWrite + Unpin, peer: Peer, active: &ActiveConnection) {
        let service = Extension(peer).layer(self.router.clone());
        let service = ServiceExt::<Request<Incoming>>::map_response(service, active.on_reply());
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
            () = active.until_turn_ends() => {}
        }
        connection.as_mut().graceful_shutdown();
        // A request that has begun still gets time for its headers, its body and its join.
        let Limits { read_timeout, join_timeout, .. } = self.limits;
        let ended = timeout(read_timeout.0.saturating_mul(2).saturating_add(join_timeout.0), &mut connection).await;
        if ended.is_err() && active.is_download() {
            let _ = timeout(LONGEST_DOWNLOAD, self.stopping.run_until_cancelled(connection)).await;
        }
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
