// The shop of examples/flash-sale.
//
//	shop SIDECAR_ADDRESS MARIADB_SOCKET
package main

import (
	"database/sql"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"

	_ "github.com/go-sql-driver/mysql"
	"google.golang.org/grpc"
	pb "lockusher/v1"
)

type shop struct {
	db    *sql.DB
	locks pb.LockServiceClient
	stock pb.StockServiceClient
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: shop SIDECAR_ADDRESS MARIADB_SOCKET")
	}
	sidecar, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	db, err := sql.Open("mysql", "root@unix("+os.Args[2]+")/shop?clientFoundRows=true")
	if err != nil {
		log.Fatal(err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	s := shop{db, pb.NewLockServiceClient(sidecar), pb.NewStockServiceClient(sidecar)}
	handlePost("/buyWithoutLock", s.buyWithoutLock)
	handlePost("/buy", s.buy)
	handlePost("/decrByStock", s.decrByStock)
	fmt.Println("listening on", listener.Addr())
	log.Fatal(http.Serve(listener, nil))
}

func handlePost(path string, handler func(*http.Request) (string, error)) {
	http.HandleFunc(path, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodPost {
			http.Error(w, "use POST", http.StatusMethodNotAllowed)
		} else if text, err := handler(r); err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
		} else {
			fmt.Fprint(w, text)
		}
	})
}
