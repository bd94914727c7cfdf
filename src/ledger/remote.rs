//! The ledger of a standalone server that is running, through its admin socket: the calls, and the server's routes.

use std::sync::Arc;

use async_trait::async_trait;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Json, Router};
use jiff::Timestamp;

use super::approval_list::ApprovalList;
use super::cache::Cache;
use super::index::Index;
use super::object::NodeJoin;
use super::packed::Snapshot;
use super::records::Ledger;
use super::socket::AdminSocket;
use super::store::{Store, StoreError};
use crate::kube::watch::{Object, UnreadableObject};

/// How many records one call returns. It bounds the memory that a list costs the server.
const PAGE: usize = 200;

struct RemoteStore {
    socket: AdminSocket,
    cache: Cache,
}

impl Ledger {
    /// Lists the records of the server on this socket. After that, the index sees only this process's own writes.
    pub async fn through(socket: AdminSocket) -> anyhow::Result<Self> {
        let mut list = Index::default();
        let mut last = String::new();
        while let page @ [_, ..] = socket.call::<Vec<NodeJoin>>("/v1/records/list", &last).await?.as_slice() {
            for record in page {
                last = list.set(Ok(record.clone()), None).to_string();
            }
        }
        for object in socket.call::<Vec<UnreadableObject>>("/v1/records/unreadable", &()).await? {
            list.set(Err(object), None);
        }
        let cache = Cache::default();
        cache.replace(list);
        Ok(Self::new(RemoteStore { socket, cache: cache.clone() }, cache))
    }

    /// The routes that answer a ledger which was opened with [`Self::through`].
    pub fn admin_routes(self: Arc<Self>) -> Router {
        type Own = State<Arc<Ledger>>;
        let list = async |own: Own, after: Json<String>| {
            let page = own.cache.read(|index| Snapshot(index.after(&after).take(PAGE).cloned().collect()))?;
            Ok::<_, StoreError>(Json(page.unpack()?))
        };
        let unreadable = async |own: Own| own.cache.read(|index| Json(Vec::from_iter(index.unreadable().cloned())));
        let get = async |own: Own, name: Json<String>| own.store.get(&name).await.map(Json);
        let put = async |own: Own, Json(record)| own.store.put(record).await.map(Json);
        let delete = async |own: Own, record: Json<NodeJoin>| own.store.delete(&record).await.map(Json);
        let get_approvals = async |own: Own| own.store.get_approvals().await.map(Json);
        let put_approvals = async |own: Own, Json(list)| own.store.put_approvals(list).await.map(Json);
        Router::new()
            .route("/v1/records/list", post(list))
            .route("/v1/records/unreadable", post(unreadable))
            .route("/v1/records/get", post(get))
            .route("/v1/records/put", post(put))
            .route("/v1/records/delete", post(delete))
            .route("/v1/approvals/get", post(get_approvals))
            .route("/v1/approvals/put", post(put_approvals))
            .route("/v1/time", post(async || Json(Timestamp::now())))
            .with_state(self)
    }
}

impl IntoResponse for StoreError {
    fn into_response(self) -> Response {
        let status =
            if matches!(self, Self::Conflict) { StatusCode::CONFLICT } else { StatusCode::SERVICE_UNAVAILABLE };
        (status, self.to_string()).into_response()
    }
}

#[async_trait]
impl Store for RemoteStore {
    async fn get(&self, name: &str) -> Result<Option<Object<NodeJoin>>, StoreError> {
        self.socket.call("/v1/records/get", &name).await
    }

    async fn put(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        let written: NodeJoin = self.socket.call("/v1/records/put", &record).await?;
        self.cache.set(Ok(written.clone()));
        Ok(written)
    }

    async fn delete(&self, record: &NodeJoin) -> Result<(), StoreError> {
        self.socket.call("/v1/records/delete", record).await.inspect(|()| self.cache.remove(record.name()))
    }

    async fn get_approvals(&self) -> Result<Option<ApprovalList>, StoreError> {
        self.socket.call("/v1/approvals/get", &()).await
    }

    async fn put_approvals(&self, list: ApprovalList) -> Result<(), StoreError> {
        self.socket.call("/v1/approvals/put", &list).await
    }

    async fn probe(&self) -> Option<Timestamp> {
        self.socket.call("/v1/time", &()).await.ok()
    }

    /// Each call reports its own failure.
    fn health(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
