// Sells a book, then works under a lock.
//
//	examples/go/build && examples/go/out/example [STEPS [STEP_MILLISECONDS]]
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"github.com/google/uuid"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pb "lockusher/v1"
)

// Returns the sidecar's reason, such as INSUFFICIENT_STOCK, or the gRPC code if the error has none.
func getReason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok {
			return info.Reason // info.Metadata has the details.
		}
	}
	return status.Code(err).String()
}

// Every attempt has the same request id, which makes the retries idempotent.
func sellItem(stock pb.StockServiceClient, item, orderID string) (*pb.DecrStockResponse, error) {
	request := &pb.DecrStockRequest{StockId: item, Quantity: 1, RequestId: orderID}
	for attempt := 1; ; attempt++ {
		ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
		sale, err := stock.DecrStock(ctx, request)
		cancel()
		outcomeUnknown := status.Code(err) == codes.Unavailable || status.Code(err) == codes.DeadlineExceeded
		if !outcomeUnknown || attempt == 5 {
			return sale, err
		}
		time.Sleep(time.Duration(attempt) * 200 * time.Millisecond)
	}
}

// Returns when the work must stop: a fifth of the ttl before the lease expires.
func getStopTime(startTime time.Time, lease *pb.Lease) time.Time {
	return startTime.Add(lease.Elapsed.AsDuration() + lease.Ttl.AsDuration()*4/5)
}

// Runs work under a lock, and cancels its context when the lease is lost.
func runWithLock(locks pb.LockServiceClient, name string, work func(ctx context.Context, token int64) error) error {
	// The stream outlives the work, because cancelling it frees the lock.
	streamCtx, cancelStream := context.WithCancel(context.Background())
	defer cancelStream()
	startTime := time.Now()
	stream, err := locks.Hold(streamCtx, &pb.HoldRequest{Name: name})
	if err != nil {
		return err
	}
	grant, err := stream.Recv()
	if err != nil {
		return err
	}
	defer func() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Second)
		defer cancel()
		// If this fails, cancelling the stream releases the lock.
		_, _ = locks.Release(ctx, &pb.ReleaseRequest{LeaseId: grant.Lease.LeaseId})
	}()

	workCtx, cancelWork := context.WithCancel(context.Background())
	defer cancelWork()
	lossCauses := make(chan string, 1)
	handleLoss := func(cause string) {
		select {
		case lossCauses <- cause:
		default:
		}
		cancelWork()
	}
	// A paused sidecar sends nothing, so only this timer detects the expiry.
	timer := time.AfterFunc(time.Until(getStopTime(startTime, grant.Lease)), func() { handleLoss("no renewal") })
	defer timer.Stop()
	go func() {
		message, err := stream.Recv()
		for ; err == nil; message, err = stream.Recv() {
			timer.Reset(time.Until(getStopTime(startTime, message.Lease)))
		}
		handleLoss(getReason(err)) // The lease is lost when the stream ends, for any reason.
	}()

	err = work(workCtx, grant.Lease.FencingToken)
	if workCtx.Err() != nil {
		return fmt.Errorf("the lease is lost: %s", <-lossCauses)
	}
	return err
}

func runExample(address string, stepCount int, stepDuration time.Duration) error {
	connection, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		return err
	}
	defer connection.Close()
	sale, err := sellItem(pb.NewStockServiceClient(connection), "book", uuid.NewString())
	if err == nil {
		fmt.Printf("sold a book, %d left\n", sale.GetRemaining())
	} else if getReason(err) == "INSUFFICIENT_STOCK" {
		fmt.Println("sold out")
	} else {
		return err
	}

	return runWithLock(pb.NewLockServiceClient(connection), "report", func(ctx context.Context, token int64) error {
		for step := 1; step <= stepCount && ctx.Err() == nil; step++ {
			fmt.Printf("step %d with token %d\n", step, token)
			select {
			case <-time.After(stepDuration): // Your work. Pass it ctx, and send the token with each write.
			case <-ctx.Done():
			}
		}
		return ctx.Err()
	})
}

func parseArgument(index, defaultValue int) int {
	if index >= len(os.Args) {
		return defaultValue
	}
	value, err := strconv.Atoi(os.Args[index])
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	log.SetFlags(0)
	address, isSet := os.LookupEnv("LOCKUSHER_ADDRESS")
	if !isSet {
		address = "127.0.0.1:7600"
	}
	if err := runExample(address, parseArgument(1, 3), time.Duration(parseArgument(2, 100))*time.Millisecond); err != nil {
		log.Fatal(err)
	}
}
