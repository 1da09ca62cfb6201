// Go client for examples/timing.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"sort"
	"time"

	"github.com/google/uuid"
	"google.golang.org/grpc"
	pb "lockusher/v1"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func measure(call func(), callers int, duration time.Duration) string {
	start := time.Now()
	results := make(chan []float64)
	for i := 0; i < callers; i++ {
		go func() {
			var latencies []float64
			for len(latencies) == 0 || time.Since(start) < duration {
				sent := time.Now()
				call()
				latencies = append(latencies, 1000*time.Since(sent).Seconds())
			}
			results <- latencies
		}()
	}
	var times []float64
	for i := 0; i < callers; i++ {
		times = append(times, <-results...)
	}
	rate := float64(len(times)) / time.Since(start).Seconds()
	sort.Float64s(times)
	return fmt.Sprintf("%.0f %.2f %.2f", rate, times[len(times)/2], times[len(times)*99/100])
}

func main() {
	ctx, duration := context.Background(), must(time.ParseDuration(os.Args[1]+"s"))
	connection := must(grpc.Dial(os.Getenv("LOCKUSHER_ADDRESS"), grpc.WithInsecure()))
	locks, stock := pb.NewLockServiceClient(connection), pb.NewStockServiceClient(connection)
	report := func(name string, call func()) {
		for _, callers := range []int{1, 100} {
			measure(call, callers, duration) // Warms up.
			fmt.Println("go", name, callers, measure(call, callers, duration))
		}
	}
	report("sale", func() {
		must(stock.DecrStock(ctx, &pb.DecrStockRequest{StockId: "timing", Quantity: 1, RequestId: uuid.NewString()}))
	})
	report("lock", func() {
		lease := must(locks.Acquire(ctx, &pb.AcquireRequest{Name: "timing"})).Lease
		must(locks.Release(ctx, &pb.ReleaseRequest{LeaseId: lease.LeaseId}))
	})
}
