version: v2
clean: true
inputs:
  - directory: ../../proto
plugins:
  # A fencing token needs a bigint. A quantity is at most 2^53 - 1, so it fits a number.
  - local: protoc-gen-ts_proto
    out: src/generated/lock
    types: [lockusher.v1.LockService]
    opt: [forceLong=bigint, outputServices=grpc-js, importSuffix=.js, outputJsonMethods=false, useExactTypes=false]
  - local: protoc-gen-ts_proto
    out: src/generated/stock
    types: [lockusher.v1.StockService]
    opt: [forceLong=number, outputServices=grpc-js, importSuffix=.js, outputJsonMethods=false, useExactTypes=false]
