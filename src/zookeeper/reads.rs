//! Reads and watches. Each request is sent when its function is called, not when the future is awaited.

use futures_util::{FutureExt, future::BoxFuture};
use zookeeper_client::{Client, Error, MultiReadResult, OneshotWatcher, Stat};

use super::{MultiReadSplitter, Node, Query, ReadResult};

/// Returns a result for each of `queries`, in order.
pub(super) fn read_queries<'a>(
    client: &'a Client,
    splitter: &MultiReadSplitter,
    queries: Vec<Query>,
) -> BoxFuture<'a, Result<Vec<ReadResult>, Error>> {
    splitter.read_chunks(queries, move |chunk| read_chunk(client, chunk)).boxed()
}

fn read_chunk<'a>(client: &'a Client, queries: &[Query]) -> BoxFuture<'a, Result<Vec<ReadResult>, Error>> {
    let response = send_multi_read(client, queries);
    let [query] = queries else { return response };
    let query = query.clone();
    async move {
        // One result can exceed `maxResponseBytes` by itself. That limit does not apply to a plain read.
        let result = match (response.await, query) {
            (Err(Error::BadArguments(_)), Query::Children(path)) => {
                client.list_children(&path).await.map(ReadResult::Children)
            }
            (Err(Error::BadArguments(_)), Query::Data(path)) => {
                client.get_data(&path).await.map(|(data, stat)| convert_node(data, &stat))
            }
            (response, _) => return response,
        };
        Ok(vec![result.or_else(convert_error)?])
    }
    .boxed()
}

pub(super) fn send_multi_read<'a>(
    client: &'a Client,
    queries: &[Query],
) -> BoxFuture<'a, Result<Vec<ReadResult>, Error>> {
    let mut reader = client.new_multi_reader();
    let added = queries.iter().try_for_each(|query| match query {
        Query::Children(path) => reader.add_get_children(path),
        Query::Data(path) => reader.add_get_data(path),
    });
    let response = added.map(|()| reader.commit());
    async move {
        let results = response?.await?.into_iter().map(|result| match result {
            MultiReadResult::Children { children } => Ok(ReadResult::Children(children)),
            MultiReadResult::Data { data, stat } => Ok(convert_node(data, &stat)),
            MultiReadResult::Error { err } => convert_error(err),
            _ => Err(Error::UnexpectedError("unknown type of multiRead result".into())),
        });
        results.collect()
    }
    .boxed()
}

/// Returns no watcher if the znode is missing, or if its ACL denies the read.
pub(super) fn read_and_watch<'a>(
    client: &'a Client,
    query: &Query,
) -> BoxFuture<'a, Result<(ReadResult, Option<OneshotWatcher>), Error>> {
    let handle_error = |error| convert_error(error).map(|result| (result, None));
    match query {
        Query::Children(path) => client
            .list_and_watch_children(path)
            .map(move |result| {
                result.map_or_else(handle_error, |(names, watcher)| {
                    Ok((ReadResult::Children(names), Some(watcher)))
                })
            })
            .boxed(),
        Query::Data(path) => client
            .get_and_watch_data(path)
            .map(move |result| {
                result.map_or_else(handle_error, |(data, stat, watcher)| {
                    Ok((convert_node(data, &stat), Some(watcher)))
                })
            })
            .boxed(),
    }
}

fn convert_node(data: Vec<u8>, stat: &Stat) -> ReadResult {
    ReadResult::Node(Node {
        data,
        version: stat.version,
        created_zxid: stat.czxid,
        created_unix_ms: stat.ctime,
    })
}

/// `NoNode` and `NoAuth` are results of one query. Any other error fails the request.
fn convert_error(error: Error) -> Result<ReadResult, Error> {
    match error {
        Error::NoNode => Ok(ReadResult::Missing),
        Error::NoAuth => Ok(ReadResult::Denied),
        error => Err(error),
    }
}
