//! The ledger of a standalone server that is running, through its admin socket.

use std::sync::Arc;

use async_trait::async_trait;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::approval_list::ApprovalList;
use super::object::NodeJoin;
use super::packed::PackedRecord;
use super::store::{Store, StoreError};
use crate::ledger::socket::{AdminSocket, Request};

/// How many records one call returns. It bounds the memory that a list costs the server.
const PAGE: usize = 200;

pub struct RemoteStore(pub AdminSocket);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Call {
    Find { machine: String, name: Option<String> },
    Get(Vec<String>),
    Names,
    Create(NodeJoin),
    Replace(NodeJoin),
    Delete(NodeJoin),
    GetApprovals,
    PutApprovals(ApprovalList),
}

/// The server's side: makes one call on its own store.
pub async fn answer(store: &dyn Store, call: Value) -> anyhow::Result<Value> {
    let outcome = match serde_json::from_value(call)? {
        Call::Find { machine, name } => store.find(&machine, name.as_deref()).await.map(|record| json!(record)),
        Call::Get(names) => {
            let mut records = Vec::new();
            for name in names {
                records.extend(store.get(&name).await?);
            }
            Ok(json!(records))
        }
        Call::Names => store.names().await.map(|names| json!(names)),
        Call::Create(record) => store.create(record).await.map(|record| json!(record)),
        Call::Replace(record) => store.replace(record).await.map(|record| json!(record)),
        Call::GetApprovals => store.get_approvals().await.map(|list| json!(list)),
        Call::PutApprovals(list) => store.put_approvals(list).await.map(|()| Value::Null),
        Call::Delete(record) => store.delete(&record).await.map(|()| Value::Null),
    };
    Ok(match outcome {
        Err(StoreError::Conflict) => json!(Reply::<()>::Conflict),
        outcome => json!(Reply::Done(outcome?)),
    })
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Reply<T> {
    Done(T),
    Conflict,
}

impl RemoteStore {
    async fn call<T: DeserializeOwned>(&self, call: Call) -> Result<T, StoreError> {
        match self.0.call(&Request::Store(json!(call))).await {
            Ok(Reply::Done(value)) => Ok(value),
            Ok(Reply::Conflict) => Err(StoreError::Conflict),
            Err(error) => Err(StoreError::Unavailable(format!("{error:#}"))),
        }
    }

    async fn get_all(&self, names: &[String]) -> Result<Vec<Arc<NodeJoin>>, StoreError> {
        self.call(Call::Get(names.to_vec())).await
    }
}

#[async_trait]
impl Store for RemoteStore {
    async fn find(&self, machine: &str, name: Option<&str>) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        self.call(Call::Find { machine: machine.to_owned(), name: name.map(str::to_owned) }).await
    }

    async fn get(&self, name: &str) -> Result<Option<Arc<NodeJoin>>, StoreError> {
        Ok(self.get_all(&[name.to_owned()]).await?.pop())
    }

    async fn names(&self) -> Result<Vec<String>, StoreError> {
        self.call(Call::Names).await
    }

    async fn all(&self) -> Result<Vec<PackedRecord>, StoreError> {
        let mut found = Vec::new();
        for page in self.names().await?.chunks(PAGE) {
            for record in self.get_all(page).await? {
                found.push(PackedRecord::new(&record)?);
            }
        }
        Ok(found)
    }

    async fn create(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        self.call(Call::Create(record)).await
    }

    async fn replace(&self, record: NodeJoin) -> Result<NodeJoin, StoreError> {
        self.call(Call::Replace(record)).await
    }

    async fn delete(&self, record: &NodeJoin) -> Result<(), StoreError> {
        self.call(Call::Delete(record.clone())).await
    }

    async fn get_approvals(&self) -> Result<Option<ApprovalList>, StoreError> {
        self.call(Call::GetApprovals).await
    }

    async fn put_approvals(&self, list: ApprovalList) -> Result<(), StoreError> {
        self.call(Call::PutApprovals(list)).await
    }

    async fn probe(&self) -> Option<Timestamp> {
        None
    }

    /// Each call reports its own failure.
    async fn readiness(&self) -> Result<(), StoreError> {
        Ok(())
    }
}
