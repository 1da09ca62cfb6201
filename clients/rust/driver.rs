//! The scenario driver of the Rust client. See scenarios/harness.py.

use std::{
    collections::HashMap,
    env, io,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt, TryStreamExt};
use lockusher::{
    Reason,
    client::{Client, Error, Lease},
    model::RequestError,
    proto::{POOL, StockBasis, StockOperation},
};
use prost::Message;
use prost_reflect::{DynamicMessage, MessageDescriptor, SerializeOptions};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};
use strum::VariantArray;
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinError},
};

#[derive(Deserialize)]
struct Request {
    id: u64,
    method: String,
    args: Vec<Value>,
    options: Map<String, Value>,
}

impl Request {
    fn get_text(&self, index: usize) -> &str {
        self.args[index].as_str().unwrap()
    }

    /// Accepts a string too, as the Node driver reports fencing tokens.
    fn get_integer(&self, index: usize) -> i64 {
        self.args[index].as_i64().unwrap_or_else(|| self.get_text(index).parse().unwrap())
    }
}

fn parse<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn parse_items(value: &Value) -> HashMap<String, i64> {
    parse(value)
}

fn get_descriptor<M: Message>() -> MessageDescriptor {
    let name = std::any::type_name::<M>().rsplit("::").next().unwrap();
    POOL.get_message_by_name(&format!("lockusher.v1.{name}")).unwrap()
}

fn parse_operation(value: &Value) -> StockOperation {
    DynamicMessage::deserialize(get_descriptor::<StockOperation>(), value).unwrap().transcode_to().unwrap()
}

fn to_json<M: Message>(message: M) -> Value {
    let message = DynamicMessage::decode(get_descriptor::<M>(), &*message.encode_to_vec()).unwrap();
    let options = SerializeOptions::new()
        .use_proto_field_name(true)
        .use_enum_numbers(true)
        .stringify_64_bit_integers(false)
        .skip_default_fields(false);
    message.serialize_with_options(serde_json::value::Serializer, &options).unwrap()
}

fn emit_event(id: u64, kind: &str, content: Value) {
    println!("{}", json!({"id": id, kind: content}));
}

fn emit_outcome(id: u64, outcome: Result<Result<Value, Error>, JoinError>) {
    let error = match outcome {
        Ok(Ok(result)) => return emit_event(id, "result", result),
        Ok(Err(error)) => {
            let variant = format!("{error:?}").split('(').next().unwrap().replace("Zookeeper", "ZooKeeper");
            json!({
                "type": format!("{variant}Error"),
                "message": error.to_string(),
                "reason": error.reason().map(<&str>::from),
                "details": error.info().details,
                "request_id": error.info().request_id,
            })
        }
        Err(error) if error.is_cancelled() => json!({"type": "Cancelled"}),
        Err(panic) => json!({"type": "RuntimeError", "message": panic.to_string()}),
    };
    emit_event(id, "error", error);
}

/// Emits `stopped` if the work is dropped after its lease was lost.
struct StopReporter(u64, Lease);

impl Drop for StopReporter {
    fn drop(&mut self) {
        if self.1.check().is_err() {
            emit_event(self.0, "stopped", true.into());
        }
    }
}

#[rustfmt::skip]
macro_rules! apply_option {
    ($call:ident, $value:ident, overwrite) => { if parse($value) { $call.overwrite() } else { $call } };
    ($call:ident, $value:ident, shared) => { if parse($value) { $call.shared() } else { $call } };
    ($call:ident, $value:ident, items) => { $call.items(parse_items($value)) };
    ($call:ident, $value:ident, basis) => {{
        let name = format!("STOCK_BASIS_{}", parse::<String>($value).to_uppercase());
        $call.basis(StockBasis::from_str_name(&name).unwrap())
    }};
    ($call:ident, $value:ident, $option:ident: String) => { $call.$option(parse::<String>($value)) };
    ($call:ident, $value:ident, $option:ident: Duration) => { $call.$option(Duration::from_secs_f64(parse($value))) };
    ($call:ident, $value:ident, $option:ident) => { $call.$option(parse($value)) };
}

/// Applies the options of `$request` to `$call`, and panics on one that is not listed.
macro_rules! apply_options {
    ($request:ident, $call:expr $(, $option:ident $(: $type:ident)?)*) => {
        $request.options.iter().fold($call, |call, (name, value)| match name.as_str() {
            $(stringify!($option) => apply_option!(call, value, $option $(: $type)?),)*
            _ => panic!("{} has no option {name}", $request.method),
        })
    };
}

struct Driver {
    client: Client,
    leases: Mutex<HashMap<u64, Lease>>,
    /// `finish` or `fail`, by request id.
    commands: watch::Sender<HashMap<u64, String>>,
}

impl Driver {
    async fn do_work(&self, id: u64, lease: Lease) -> Value {
        self.leases.lock().unwrap().insert(id, lease.clone());
        let grant = json!({
            "lease_id": lease.lease_id(),
            "fencing_token": lease.fencing_token(),
            "fencing_tokens": lease.fencing_tokens(),
        });
        emit_event(id, "lease", grant);
        let _reporter = StopReporter(id, lease);
        let mut commands = self.commands.subscribe();
        let command = commands.wait_for(|commands| commands.contains_key(&id)).await.unwrap()[&id].clone();
        assert!(command != "fail", "the work failed");
        Value::Null
    }

    async fn run_lock(&self, mut request: Request) -> Result<Value, Error> {
        let mut lock = match &request.args[0] {
            Value::String(name) => self.client.lock(name),
            names => self.client.lock_all(parse::<Vec<String>>(names)),
        };
        if let Some(parent_id) = request.options.remove("parent") {
            lock = lock.parent(&self.leases.lock().unwrap()[&parse(&parent_id)]);
        }
        apply_options!(request, lock, wait: Duration, shared, permits, owner: String, min_hold: Duration, max_hold: Duration)
            .run(async |lease| self.do_work(request.id, lease).await)
            .await
    }

    async fn run_request(self: Arc<Self>, mut request: Request) -> Result<Value, Error> {
        request.options.remove("cancellable");
        let is_cart = request.args.is_empty() && request.options.contains_key("items");
        let cart = is_cart.then(|| parse_items(&request.options.remove("items").unwrap()));
        let (client, id) = (&self.client, request.id);
        let (text, integer) = (|index| request.get_text(index), |index| request.get_integer(index));
        macro_rules! run_call {
            ($($arguments:tt)*) => {
                to_json(apply_options!(request, $($arguments)*, total_timeout: Duration).await?)
            };
        }
        macro_rules! run_write {
            ($($arguments:tt)*) => {
                run_call!($($arguments)*, wait: Duration, lease_id: String)
            };
        }
        macro_rules! collect_pages {
            ($pages:expr) => {
                Value::Array(apply_options!(request, $pages, page_size, total_timeout: Duration).map_ok(to_json).try_collect().await?)
            };
        }
        Ok(match request.method.as_str() {
            "lock" => self.run_lock(request).await?,
            "run_as_leader" => {
                let owner: String = request.options.get("owner").map(parse).unwrap_or_default();
                client.run_as_leader(text(0), owner, async |lease| self.do_work(id, lease).await).await?
            }
            "inspect_lock" => to_json(client.inspect_lock(text(0)).await?),
            "list_locks" => collect_pages!(client.list_locks(text(0))),
            "watch_lock" => to_json(client.watch_lock(text(0)).next().await.unwrap()?),
            "force_release" => {
                let call = client.force_release(text(0), integer(1));
                to_json(apply_options!(request, call, reason: String, requester: String).await?)
            }
            "decr_stock" => {
                let call = cart
                    .map_or_else(|| client.decr_stock(text(0), integer(1)), |cart| client.decr_cart(cart));
                run_write!(call, request_id: String, buyer: String)
            }
            "reserve_stock" => {
                let call = cart.map_or_else(
                    || client.reserve_stock(text(0), integer(1)),
                    |cart| client.reserve_cart(cart),
                );
                run_write!(call, request_id: String, buyer: String, ttl: Duration)
            }
            "incr_stock" => run_write!(client.incr_stock(text(0), integer(1)), request_id: String),
            "set_stock" => {
                run_write!(client.set_stock(text(0), integer(1)), request_id: String, expected, overwrite, basis)
            }
            "adjust_stock" => {
                let call = client.adjust_stock(text(0), integer(1));
                run_write!(call, request_id: String, buyer: String, reason: String)
            }
            "refund_stock" => run_write!(client.refund_stock(text(0), text(1)), refund_id: String, items),
            "update_reservation" => {
                run_write!(client.update_reservation(text(0), text(1)), update_id: String, items, ttl: Duration)
            }
            "confirm_reservation" => run_write!(client.confirm_reservation(text(0), text(1)), items),
            "cancel_reservation" => run_write!(client.cancel_reservation(text(0), text(1))),
            "set_buyer_limit" => run_write!(client.set_buyer_limit(text(0), integer(1))),
            "delete_stock" => run_write!(client.delete_stock(text(0))),
            "get_stock" => run_call!(client.get_stock(text(0))),
            "lookup_request" => to_json(client.lookup_request(text(0), text(1)).await?),
            "list_stock" => collect_pages!(client.list_stock(text(0))),
            "list_reservations" => collect_pages!(client.list_reservations(text(0))),
            "accept_rollback" => to_json(client.accept_rollback().await?),
            "batch_stock" => to_json(
                client.batch_stock(request.args[0].as_array().unwrap().iter().map(parse_operation)).await?,
            ),
            "list_error_reasons" => {
                let errors =
                    Reason::VARIANTS.iter().map(|&reason| Error::from(RequestError::new(reason, "")));
                errors.filter_map(|error| error.reason()).map(<&str>::from).collect()
            }
            method => panic!("unknown method {method}"),
        })
    }
}

fn main() -> anyhow::Result<()> {
    let runtime = tokio::runtime::Runtime::new()?;
    let _context = runtime.enter();
    let timeout = Duration::from_secs_f64(env::var("DRIVER_TIMEOUT").map_or(Ok(10.0), |text| text.parse())?);
    let client =
        Client::from_env()?.with_timeout(timeout).with_max_attempts(env::args().nth(1).unwrap().parse()?);
    let driver = Arc::new(Driver { client, leases: Mutex::default(), commands: watch::Sender::default() });
    let mut tasks = HashMap::<u64, AbortHandle>::new();
    for line in io::stdin().lines() {
        for request in serde_json::from_str::<Vec<Request>>(&line?)? {
            let id = request.id;
            match request.method.as_str() {
                "finish" | "fail" => {
                    driver.commands.send_modify(|commands| _ = commands.insert(id, request.method))
                }
                "cancel" => tasks[&id].abort(),
                _ => {
                    let task = tokio::spawn(driver.clone().run_request(request));
                    tasks.insert(id, task.abort_handle());
                    tokio::spawn(async move { emit_outcome(id, task.await) });
                }
            }
        }
    }
    Ok(())
}
